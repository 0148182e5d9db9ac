"""Starts copies of a trainer from one process that has imported it, which saves seconds for each.

A copy is no descendant of its command, so `preshape warm` does not protect files from it.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LARGEST_REQUEST = 1 << 20


@contextmanager
def commands_for(script: str) -> Iterator[list[str]]:
    """Yields a command that acts like `python SCRIPT`. The script must have a `main()`."""
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory() as folder, _socket() as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen(64)
        words = [sys.executable, __file__, "serve", script, str(listener.fileno())]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(words, pass_fds=[listener.fileno()], env=variables) as server:
            listener.close()
            try:
                yield [sys.executable, "-S", __file__, "run", path]
            finally:
                server.kill()


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _run(path: str, *arguments: str) -> None:
    with _socket() as connection:
        connection.connect(path)
        request = json.dumps([arguments, dict(os.environ), os.getcwd()])
        socket.send_fds(connection, [request.encode()], [1, 2])
        sys.exit(0 if connection.recv(1) else 1)


def _serve(script: str, descriptor: str) -> None:
    import gc
    import threading

    from preshape._autoload import autoload

    folder, name = os.path.split(script)
    sys.path.insert(0, folder)
    trainer = importlib.import_module(name.removesuffix(".py"))
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=int(descriptor))
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, outputs, *_ = socket.recv_fds(connection, _LARGEST_REQUEST, 2)
    for number, output in enumerate(outputs, 1):
        os.dup2(output, number)
    sys.argv[1:], variables, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)

    def end_with_the_command() -> None:
        connection.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_command, daemon=True).start()
    autoload()
    trainer.main()
    sys.stdout.flush()
    connection.send(b"0")
    os._exit(0)


if __name__ == "__main__":
    (_serve if sys.argv[1] == "serve" else _run)(*sys.argv[2:])

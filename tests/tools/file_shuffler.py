"""Changes the files in its working folder at random, and writes down all that it observes.

Its arguments are the number of folders, which are named by their seeds, and the file to write.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "c", "link"]


def populate(folder):
    for name in ("a/a/a", "a/a/b", "a/b", "b", "c/c"):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"old {name}")
    Path(folder, "link").symlink_to("a")
    Path(folder, "c/link").symlink_to("../b")


def contents(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink():
                found[str(path)] = f"-> {os.readlink(path)}"
            else:
                found[str(path)] = "folder" if path.is_dir() else path.read_text()
    return found


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def relative_to_descriptor(path, other):
    descriptor = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.rename(os.path.basename(path), other, src_dir_fd=descriptor)
    finally:
        os.close(descriptor)


def write_draft_and_replace(path, text):
    write(f"{path}.draft", "w", text)
    os.replace(f"{path}.draft", path)


def shuffle(seed):
    draw = random.Random(seed)

    def pick():
        return "/".join([str(seed), *draw.choices(NAMES, k=draw.choice([1, 1, 2, 2, 3]))])

    operations = [
        lambda path: write(path, draw.choice(["w", "a", "r+", "x"]), f"{draw.random():.3}"),
        lambda path: write_draft_and_replace(path, f"{draw.random():.3}"),
        lambda path: os.truncate(path, draw.randrange(4)),
        lambda path: os.rename(path, pick()),
        lambda path: relative_to_descriptor(path, pick()),
        lambda path: os.symlink(draw.choice(NAMES), path),
        lambda path: sorted(os.listdir(path)),
        lambda path: Path(path).read_text(),
        os.unlink,
        os.rmdir,
        os.mkdir,
        shutil.rmtree,
    ]
    for _ in range(60):
        number, path = draw.randrange(len(operations)), pick()
        try:
            result = operations[number](path)
        except OSError as error:
            # With two faults at once, file systems differ in which one they report.
            result = "failed" if number in (3, 4) else error.errno
        yield [number, path, result, contents(str(seed))]


if __name__ == "__main__":
    observed = [list(shuffle(seed)) for seed in range(int(sys.argv[1]))]
    Path(sys.argv[2]).write_text(json.dumps(observed))

"""Writes BUILD/by_file/compile_commands.json, where each file has the command of its group."""

import json
import re
import sys
from pathlib import Path


def members(source: str) -> list[str]:
    if "/Unity/" not in source:
        return [source]
    return re.findall(r'^#include "(.*)"$', Path(source).read_text(), re.MULTILINE)


def main(build: Path) -> None:
    commands = [
        {**entry, "file": file, "command": entry["command"].replace(entry["file"], file)}
        for entry in json.loads((build / "compile_commands.json").read_text())
        for file in members(entry["file"])
    ]
    (build / "by_file").mkdir(exist_ok=True)
    (build / "by_file/compile_commands.json").write_text(json.dumps(commands))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

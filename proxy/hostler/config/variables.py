"""Environment variables, and the private file that holds them for a service, which has no shell to set them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from .error import ConfigError

_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(?P<name>\w+)=(?P<value>.*)")


def variable(name: str) -> str | None:
    """Returns a variable from the environment, or else from the private file.

    The file is read each time, so that a reload sees a line that was added to it.
    """
    if name in os.environ:
        return os.environ[name]
    return read_variables(variables_file(Path.home())).get(name)


def variables_file(home: Path) -> Path:
    return home / ".config/hostler/env"


def read_variables(file: Path) -> dict[str, str]:
    """Reads a file of NAME=value lines. A value is the rest of its line, less one pair of quotes around it."""
    variables = {}
    for number, line in enumerate(_lines(file), 1):
        if assignment := _ASSIGNMENT.fullmatch(line):
            value = assignment["value"].strip()
            variables[assignment["name"]] = value[1:-1] if re.fullmatch(r"\".*\"|'.*'", value) else value
        elif line.strip() and not line.lstrip().startswith("#"):
            raise ConfigError(f"{file}:{number}: is not NAME=value. Correct it, or start it with #.")
    return variables


def write_variables(file: Path, variables: Mapping[str, str]) -> None:
    """Sets these variables in the file, which only its owner may read. Its other lines stay as they are."""
    lines = []
    for line in _lines(file):
        assignment = _ASSIGNMENT.fullmatch(line)
        if assignment is None or assignment["name"] not in variables:
            lines.append(line)
    for name, value in variables.items():
        if "\n" in value or "\r" in value:
            raise ConfigError(f"${name} has a line break, which {file} can't hold. Remove it.")
        lines.append(f"{name}='{value}'")
    file.touch(0o600)
    file.chmod(0o600)
    file.write_text("".join(f"{line}\n" for line in lines), "utf-8", "surrogateescape")


def _lines(file: Path) -> list[str]:
    """Returns the file's lines. A missing file has none."""
    try:
        text = file.read_text("utf-8-sig", "surrogateescape")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from None
    return text.removesuffix("\n").split("\n") if text else []

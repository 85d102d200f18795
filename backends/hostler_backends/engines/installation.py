"""Finding out which version of an engine is installed, and saying how to install one."""

import re
import shlex
import site
import subprocess
import sys
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path


def stamp(file: Path) -> str:
    """Returns a text that changes whenever the file does. For a missing file it matches no other."""
    try:
        status = file.stat()
    except OSError:
        return uuid.uuid4().hex
    return f"{file.resolve()} {status.st_size} {status.st_mtime_ns}"


def packages_stamp() -> str:
    """Returns a text that changes whenever any Python package is installed, upgraded or removed."""
    folders = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    return " ".join(stamp(folder) for folder in folders if folder.is_dir())


def package_versions(*names: str) -> str:
    """Returns the names of these packages' .dist-info folders, which hold their versions."""
    # Importing importlib.metadata would cost the proxy some megabytes.
    found: list[str] = []
    for folder in sys.path:
        for name in names:
            found += [each.name for each in Path(folder).glob(f"{name}-*.dist-info")]
    return " ".join(found)


def package_version(name: str) -> tuple[int, ...]:
    """Returns a package's version as numbers, or no numbers if it is not installed."""
    return tuple(map(int, re.findall(r"\d+", package_versions(name))[:3]))


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version)) or "of an unknown version"


def output_of(command: list[str], env: Mapping[str, str]) -> tuple[bool, str]:
    """Runs a command, and returns whether it succeeded and all that it wrote."""
    try:
        result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return result.returncode == 0, (result.stdout + result.stderr).strip()


def pip_install(*requirements: str) -> str:
    """Returns the shell command that installs into Hostler's own environment, which has no pip if uv made it."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements])

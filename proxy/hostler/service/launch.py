"""What a service manager must be told, because a service gets nothing of the shell that installed it."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..config import ConfigError

_FOLDERS = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "OLLAMA_MODELS",
    "LLAMA_CACHE",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "SSL_CERT_FILE",
)
_PLAIN = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE")
_PRIVATE = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
    "no_proxy",
)  # a URL may hold a password


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    environment: Mapping[str, str]  # goes in the service's file, which others can read
    stop_seconds: int
    home: Path
    user: str | None = None  # for a system-wide service

    def __post_init__(self) -> None:
        for text in (*self.command, *self.environment.values(), str(self.home)):
            if not text.isprintable():
                raise ConfigError(f"{text!r} has a character that a service file can't hold. Rename it.")


def plain_variables() -> dict[str, str]:
    folders = {name: str(Path(os.environ[name]).expanduser().absolute()) for name in _FOLDERS if os.environ.get(name)}
    path = dict.fromkeys(each for each in os.get_exec_path() if each.startswith("/"))
    return {"PATH": ":".join(path), **folders, **{name: os.environ[name] for name in _PLAIN if name in os.environ}}


def private_variables(config: Path) -> dict[str, str]:
    """Those that the config reads, and those that a download needs."""
    data = config.read_bytes().replace(b"\0", b"") if config.is_file() else b""
    names = (*(name.decode() for name in re.findall(rb"\$\{(\w+)\}", data)), *_PRIVATE)
    return {name: os.environ[name] for name in names if name in os.environ and name != "PORT"}


def read_variables(file: Path) -> dict[str, str]:
    """NAME=value words, quoted as a shell would. A file that is missing has none."""
    try:
        pairs = [word.split("=", 1) for word in shlex.split(file.read_text(errors="surrogateescape"), comments=True)]
        return {name: value for name, value in pairs}  # noqa: C416 - it checks that each is a pair
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from None
    except ValueError:
        raise ConfigError(f"{file}: write one NAME=value a line, with quotes around a value that has spaces.") from None


def write_variables(file: Path, variables: Mapping[str, str]) -> None:
    text = "".join(f"{name}={shlex.quote(value)}\n" for name, value in (read_variables(file) | dict(variables)).items())
    file.touch(0o600)
    file.chmod(0o600)
    file.write_text(text, errors="surrogateescape")

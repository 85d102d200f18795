"""The command and the environment with which a service manager runs Hostler.

A service inherits nothing from the shell that installed it, so the variables that matter are copied at installation.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..config import ConfigError

# These hold paths. They are made absolute, because the service starts in another folder.
_PATH_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_TOKEN_PATH",
    "OLLAMA_MODELS",
    "LLAMA_CACHE",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
)

# These are copied as they are.
_OTHER_VARIABLES = (
    "LD_LIBRARY_PATH",
    "HF_HUB_OFFLINE",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
)

# Downloads need these. The URLs count as secrets too, because a URL may hold a password.
_PRIVATE_VARIABLES = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
)

_COMMENT_LINE = re.compile(rb"^\s*#.*", re.MULTILINE)
_VARIABLE_REFERENCE = re.compile(rb"\$\{(\w+)\}")


@dataclass(frozen=True)
class Launch:
    """How to run Hostler, in terms that suit any service manager."""

    command: tuple[str, ...]
    environment: Mapping[str, str]  # It goes in the service's file, which other users can read.
    stop_seconds: int  # how long Hostler may take to stop before it is killed
    home: Path
    user: str | None = None  # whom a system-wide service runs as

    def __post_init__(self) -> None:
        for text in (*self.command, *self.environment.values(), str(self.home)):
            if not text.isprintable():
                raise ConfigError(f"{text!r} has a character that a service file can't hold. Rename it.")


def plain_variables() -> dict[str, str]:
    """Returns the shell's variables that the service needs and that are not secret."""
    absolute_folders = [folder for folder in os.get_exec_path() if folder.startswith("/")]
    without_repeats = dict.fromkeys(absolute_folders)
    variables = {"PATH": ":".join(without_repeats)}
    for name in _PATH_VARIABLES:
        if os.environ.get(name):
            variables[name] = str(Path(os.environ[name]).expanduser().absolute())
    for name in _OTHER_VARIABLES:
        if name in os.environ:
            variables[name] = os.environ[name]
    return variables


def private_variables(config: Path) -> dict[str, str]:
    """Returns the shell's variables that may be secret: those that the config uses, and those that downloads need."""
    names = [*_variables_used_in(config), *_PRIVATE_VARIABLES]
    return {name: os.environ[name] for name in names if name in os.environ}


def _variables_used_in(config: Path) -> list[str]:
    """Finds the `${NAME}`s in a config, outside its comment lines. `${PORT}` is left out, because Hostler sets it."""
    if not config.is_file():
        return []
    # Without its zero bytes, the ASCII in a UTF-16 file reads the same as in UTF-8.
    data = config.read_bytes().replace(b"\0", b"")
    data = _COMMENT_LINE.sub(b"", data)
    return [name.decode() for name in _VARIABLE_REFERENCE.findall(data) if name != b"PORT"]

"""Where Hostler keeps what it learns, as opposed to its config and its disposable caches."""

import os
from pathlib import Path


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "hostler"

"""Has mlx-lm read a model's optional `generation_config.json` as Hostler does.

By itself, mlx-lm passes over that file if it is not JSON, but fails if it is not UTF-8 text, not an object or not
readable. It also drops the stop tokens of a file that has a byte order mark, which some editors add.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlx_lm import utils

from ..models.mlx import read_generation_config


def tolerate_damaged_generation_config() -> None:
    """Replaces mlx-lm's `load_config` with one that shows it a clean copy of the file."""
    load_config = utils.load_config

    def load_clean_config(folder: Path) -> Any:
        recommended, _ = read_generation_config(folder)
        with TemporaryDirectory(prefix="hostler-") as scratch:
            Path(scratch, "config.json").symlink_to(folder.absolute() / "config.json")
            Path(scratch, "generation_config.json").write_text(json.dumps(recommended))
            return load_config(Path(scratch))

    utils.load_config = load_clean_config

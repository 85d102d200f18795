"""Which flags the installed llama-server takes, read from its help. Its version number is no guide to that."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .installation import output_of, stamp

_LOSSES = {
    "--kv-unified": "it takes one request at a time",
    "--ctx-checkpoints": "sliding-window and recurrent models may read a prompt again",
    "--slot-save-path": "conversations are not saved",
    "--mmproj": "it can't see images",
    "--reranking": "it can't rerank",
    "--cache-type-k": "`kv_bits` has no effect",
}
"""What a user loses with a build that lacks a flag. Hostler's other flags only limit what such a build lacks too."""

_known_builds: dict[str, "Build"] = {}  # By the stamp of the program's file.


@dataclass(frozen=True)
class Build:
    """One build of llama-server. A build whose help is unknown is taken to be current."""

    help: str = field(default="", repr=False)

    @classmethod
    def on_path(cls, env: Mapping[str, str]) -> "Build":
        """Returns the build that is on PATH. It runs the program the first time, and so may block."""
        key = program_stamp(env)
        if key not in _known_builds:
            runs, output = output_of(["llama-server", "--help"], env)
            if not (runs and "--ctx-size" in output):
                # Starting it will show what is wrong.
                return cls()
            _known_builds[key] = cls(output)
        return _known_builds[key]

    def takes(self, flag: str) -> bool:
        if flag == "--kv-unified" and not self.takes("--cache-list"):
            # b6441 has this flag, but still divides the context. The builds that share it also have --cache-list.
            return False
        return not self.help or bool(re.search(rf"(?:^|,)\s*{flag}(?![\w-])", self.help, re.MULTILINE))

    @property
    def tunes_itself(self) -> bool:
        """Whether it uses the GPU and flash attention, which a quantised cache needs, without being told to."""
        return not re.search(r"--flash-attn +enable", self.help)

    def losses(self, flags: Mapping[str, object] = _LOSSES) -> list[str]:
        """Says what is lost for each of these flags that this build lacks."""
        return [f"without {flag}, {cost}" for flag, cost in _LOSSES.items() if flag in flags and not self.takes(flag)]


def program_stamp(env: Mapping[str, str]) -> str:
    return stamp(Path(shutil.which("llama-server", path=env.get("PATH")) or ""))

"""What the installed llama-server is and can do.

Its flags are read from its help. Its build number is no guide to them, because that is a count of the commits in the
builder's checkout: conda-forge's b9222 says 1, and a build from a source archive says 0.
"""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..machine import Gpu
from .installation import output_of, stamp

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

_RELEASES = "https://github.com/ggml-org/llama.cpp/releases"
_LEAST_TRUE_BUILD_NUMBER = 1000
_FIRST_RELEASE_THAT_MAY_SAVE_CHECKPOINTS = (0, 3)  # 1.0 saves them in its slot files, and releases before 0.3 don't.

# Since August 2026 it prints "version: 1.0.0-dev (build 0, commit unknown)", and before that "version: 9222 (3c585b3)".
_VERSION_LINES = (
    re.compile(r"version: (?P<release>\d+\.\d+\S*) \(build (?P<number>\d+), commit (?P<commit>[^)]*)\)"),
    re.compile(r"version: (?P<release>)(?P<number>\d+) \((?P<commit>[^)]*)\)"),
)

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
_silent_programs: set[str] = set()  # The stamps of those that have given no help.


@dataclass(frozen=True)
class Build:
    """One build of llama-server. A build whose help is unknown is taken to be current."""

    help: str = field(default="", repr=False)
    has_old_slot_files: bool = False  # They leave out the checkpoints, and can't be written with a projector.

    @classmethod
    def on_path(cls, env: Mapping[str, str]) -> "Build":
        """Returns the build that is on PATH. It runs the program the first time, and so may block."""
        key = program_stamp(env)
        if key not in _known_builds:
            runs, output = _ask("--help", env)
            if not (runs and "--ctx-size" in output):
                # Starting it will show what is wrong.
                _silent_programs.add(key)
                return cls()
            version = Version.read(_ask("--version", env)[1])
            _known_builds[key] = cls(output, has_old_slot_files=bool(version and version.loses_checkpoints))
        return _known_builds[key]

    @classmethod
    def last_seen(cls, env: Mapping[str, str]) -> "Build":
        """Does the same, but doesn't run a broken program again. A catalog asks for each of its variants."""
        key = program_stamp(env)
        return _known_builds.get(key, cls()) if key in _silent_programs else cls.on_path(env)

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


@dataclass(frozen=True)
class Version:
    """What `llama-server --version` says."""

    name: str  # For showing.
    release: tuple[int, ...] | None  # It is empty for a build from before releases had numbers, and None if unknown.

    @classmethod
    def read(cls, output: str) -> "Version | None":
        """Finds the version among the lines that the program's backends print as they load."""
        for pattern in _VERSION_LINES:
            if match := pattern.search(output):
                release = tuple(int(part) for part in re.findall(r"\d+", match["release"])[:3])
                return cls(_version_name(**match.groupdict()), release)
        # A fork or a later build may word it in another way, and is taken to be current.
        match = re.search(r"^version: (.*)", output, re.MULTILINE)
        return cls(match[1], None) if match else None

    @property
    def loses_checkpoints(self) -> bool:
        """Whether its slot files are known to leave out the checkpoints that recurrent layers need."""
        return self.release is not None and self.release < _FIRST_RELEASE_THAT_MAY_SAVE_CHECKPOINTS


def _version_name(release: str, number: str, commit: str) -> str:
    parts = [release] if release else []
    if int(number) >= _LEAST_TRUE_BUILD_NUMBER:
        parts.append(f"b{number}")
    if commit not in ("", "unknown"):
        parts.append(f"commit {commit}")
    return ", ".join(parts) or "an unnumbered build"


def examine_build(env: Mapping[str, str], gpu: Gpu | None, install_line: str) -> tuple[str, str | None]:
    """Returns the version of the build on PATH, and all that is wrong with it together with the fixes."""
    runs, output = _ask("--version", env)
    version = Version.read(output) if runs else None
    advice = []
    if version is None:
        description = f"It doesn't run: {output[-200:]}"
        advice.append(f"Install it again: {install_line}")
    else:
        description = version.name
        if gpu and not _lists_a_gpu(env):
            advice.append(
                "It has no GPU support, and this machine has a GPU. Install a Metal, CUDA, ROCm or Vulkan build."
            )
        if costs := _costs_of_age(version, Build.on_path(env)):
            advice.append(old_build_notice(costs, env))
    if notice := _system_config_notice():
        # It comes first because the other advice may end in a command.
        advice.insert(0, notice)
    return description, " ".join(advice) or None


def old_build_notice(costs: list[str], env: Mapping[str, str]) -> str:
    return f"This llama-server has limits: {'; '.join(costs)}. {_upgrade_advice(env)}"


def _lists_a_gpu(env: Mapping[str, str]) -> bool:
    _, output = _ask("--list-devices", env)
    devices = output.rpartition("Available devices")[2]
    return bool(re.search(r"^\s+(?!BLAS|CPU)\w+: ", devices, re.MULTILINE))


def _costs_of_age(version: Version, build: Build) -> list[str]:
    """Says what a user loses with this build, beside a current one. It holds only what is known to be so."""
    costs = build.losses()
    if not build.takes("--cache-list"):
        # Both of these came later than that flag.
        costs += ["it refuses `n` above 1", "a reasoning model's reply is not resumed after a crash"]
    if version.loses_checkpoints:
        costs.append("after a restart, hybrid models such as Qwen3.5 read a saved conversation again")
        costs.append("a model with a projector saves no conversations")
        costs.append("it can't load the newest architectures")
    return costs


def _upgrade_advice(env: Mapping[str, str]) -> str:
    """Says how to get a current build. conda-forge is not named, because its builds lag by months."""
    program = _program(env)
    if "Cellar" in program.resolve().parts:
        return "For a current one, run: brew upgrade llama.cpp"
    if shutil.which("brew", path=env.get("PATH")):
        return f"For a current one, remove {program} and run: brew install llama.cpp"
    return f"Put a current one from {_RELEASES} before it on PATH."


def _system_config_notice() -> str | None:
    """Warns of llama.cpp's system-wide config, if there is one. No flag or variable keeps a worker from reading it."""
    if not os.path.exists(SYSTEM_CONFIG):  # noqa: PTH110 - Path.exists can raise
        return None
    return (
        f"Current builds read {SYSTEM_CONFIG}, which can set any option that Hostler doesn't, such as an API key, a "
        "draft model or `hf-repo`. Move it to ~/.config/llama.cpp/, which workers don't read."
    )


def _ask(flag: str, env: Mapping[str, str]) -> tuple[bool, str]:
    """Runs llama-server with one flag, and returns whether it succeeded and all that it wrote."""
    # It reads the user's config.ini before its flags, and a mistake there would make it fail.
    return output_of(["llama-server", flag], {**env, "XDG_CONFIG_HOME": os.devnull})


def program_stamp(env: Mapping[str, str]) -> str:
    return stamp(_program(env))


def _program(env: Mapping[str, str]) -> Path:
    return Path(shutil.which("llama-server", path=env.get("PATH")) or "")

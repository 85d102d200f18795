"""How much memory this machine can give to models."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"

_MIB = 2**20
_GIB = 2**30

# How much models may take by default. The rest is for other programs.
_RAM_SHARE = 0.75
_GPU_SHARE = 0.9

# An integrated AMD GPU reports its small part of RAM in the same file as a discrete one reports its own memory.
_SMALLEST_DISCRETE_GPU = 3 * _GIB

_COMMAND_TIMEOUT_SECONDS = 5

# This runs in a child process, so that the proxy never loads Metal.
_ASK_METAL = "import mlx.core as mx; print(mx.device_info()['max_recommended_working_set_size'])"


class Gpu(StrEnum):
    """The kinds of GPU that change how much memory there is, or how an engine uses it."""

    METAL = "metal"  # Apple's, which shares the RAM
    DISCRETE = "discrete"  # a card with memory of its own


@dataclass(frozen=True)
class Machine:
    """The memory that models would be loaded into."""

    memory_bytes: int  # all of it, which is what `memory: 50%` takes a share of
    auto_bytes: int  # the budget under `memory: auto`
    basis: str  # where `auto_bytes` comes from, in words
    gpu: Gpu | None = None


def this_machine() -> Machine:
    """Measures the machine that Hostler runs on."""
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if APPLE_SILICON:
        wired_limit_mb = _output_of("/usr/sbin/sysctl", "-n", "iogpu.wired_limit_mb")
        working_set = _output_of(sys.executable, "-P", "-c", _ASK_METAL)
        return apple_machine(ram, wired_limit_mb, working_set)
    nvidia_mib = _output_of("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    return other_machine(ram, Path("/"), nvidia_mib)


def apple_machine(ram: int, wired_limit_mb: str, working_set: str = "") -> Machine:
    """A Mac with Apple silicon, whose budget is what Metal recommends that the GPU use.

    `working_set` is Metal's own answer, in bytes. Without MLX to ask for it, the budget is the limit that is set with
    sysctl, or else the least that Metal gives: two thirds of up to 32 GiB of RAM, and three quarters of more.
    """
    default_limit = ram * 2 // 3 if ram <= 32 * _GIB else ram * 3 // 4
    limit = _as_number(working_set) or _as_number(wired_limit_mb) * _MIB or default_limit
    return Machine(ram, limit, "Metal's recommended working set", Gpu.METAL)


def other_machine(ram: int, root: Path, nvidia_mib: str) -> Machine:
    """Any other machine, whose budget is a share of its GPUs' memory, or else of its RAM or its cgroup's limit.

    `root` is the folder that holds /proc and /sys. `nvidia_mib` is nvidia-smi's output, with a line for each card.
    """
    cgroup_limit = min(_cgroup_limits(root), default=ram)
    is_limited = cgroup_limit < ram
    vram = _nvidia_vram(nvidia_mib) or _amd_vram(root)

    # A cgroup's limit holds even beside a larger GPU, because an engine may be a build that doesn't use the GPU.
    limit_is_tighter = is_limited and cgroup_limit * _RAM_SHARE <= vram * _GPU_SHARE
    if vram and not limit_is_tighter:
        return Machine(vram, int(vram * _GPU_SHARE), f"{_GPU_SHARE:.0%} of the GPU's memory", Gpu.DISCRETE)

    memory = min(cgroup_limit, ram)
    source = "the cgroup's limit" if is_limited else "RAM"
    return Machine(memory, int(memory * _RAM_SHARE), f"{_RAM_SHARE:.0%} of {source}", Gpu.DISCRETE if vram else None)


def _nvidia_vram(nvidia_mib: str) -> int:
    """The bytes of all NVIDIA cards together."""
    return sum(_as_number(line) * _MIB for line in nvidia_mib.splitlines())


def _amd_vram(root: Path) -> int:
    """The bytes of all discrete AMD cards together."""
    files = root.glob("sys/class/drm/card*/device/mem_info_vram_total")
    sizes = [_as_number(_text_of(file)) for file in files]
    return sum(size for size in sizes if size >= _SMALLEST_DISCRETE_GPU)


def _cgroup_limits(root: Path) -> list[int]:
    """The memory limits of this process's cgroup and of all its parents, in cgroups version 1 or 2."""
    limits = []
    # Each line is ID:CONTROLLERS:PATH. Version 1 has a line for each hierarchy, and version 2 names no controllers.
    for line in _text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            limit_files = ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            limit_files = ["memory.limit_in_bytes"]
        else:
            continue
        hierarchy = root / "sys/fs/cgroup" / controllers
        cgroup = Path(path.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            for file in limit_files:
                if limit := _as_number(_text_of(hierarchy / folder / file)):
                    limits.append(limit)
    return limits


def _as_number(text: str) -> int:
    """The whole number that a text holds. It is 0 for anything else, such as "max" or "[N/A]"."""
    return int(text) if text.strip().isdecimal() else 0


def _text_of(path: Path) -> str:
    """A file's text, or "" if it can't be read."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _output_of(*command: str) -> str:
    """A command's output, or "" if it is not installed, fails or hangs."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout

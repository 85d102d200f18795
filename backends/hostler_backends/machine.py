"""How much memory this machine can give to models."""

import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import psutil

APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"

_GIB = 2**30
_RAM_SHARE, _GPU_SHARE = 0.75, 0.9  # the rest is for other programs
_SMALLEST_DISCRETE = 3 * _GIB  # integrated GPUs report their small carve-out of RAM in the same place


class Gpu(StrEnum):
    METAL = "metal"
    DISCRETE = "discrete"


@dataclass(frozen=True)
class Machine:
    memory_bytes: int  # what a percentage is taken of
    auto_bytes: int
    basis: str  # what set auto_bytes, in words
    gpu: Gpu | None = None


def this_machine() -> Machine:
    ram = psutil.virtual_memory().total
    if APPLE_SILICON:
        return apple_machine(ram, _output("/usr/sbin/sysctl", "-n", "iogpu.wired_limit_mb"))
    return other_machine(
        ram, Path("/"), _output("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    )


def apple_machine(ram: int, wired_limit_mb: str) -> Machine:
    """Asking Metal itself would load it into the proxy, so this follows its rule: the sysctl if set, else a share."""
    usual = ram * 2 // 3 if ram <= 32 * _GIB else ram * 3 // 4
    return Machine(ram, _number(wired_limit_mb) * 2**20 or usual, "Metal's recommended working set", Gpu.METAL)


def other_machine(ram: int, root: Path, nvidia_mib: str) -> Machine:
    limit = min(_cgroup_limits(root), default=ram)
    memory, source = (limit, "the cgroup's limit") if limit < ram else (ram, "RAM")
    cards = [_number(line) * 2**20 for line in nvidia_mib.splitlines()]
    amd = (_number(_text(path)) for path in root.glob("sys/class/drm/card*/device/mem_info_vram_total"))
    vram = sum(cards) or sum(size for size in amd if size >= _SMALLEST_DISCRETE)
    # A cgroup's limit binds even beside a larger GPU, because an engine may be a build that doesn't use the GPU.
    if vram and (limit >= ram or vram * _GPU_SHARE < limit * _RAM_SHARE):
        return Machine(vram, int(vram * _GPU_SHARE), "90% of the GPU's memory", Gpu.DISCRETE)
    return Machine(memory, int(memory * _RAM_SHARE), f"75% of {source}", Gpu.DISCRETE if vram else None)


def _cgroup_limits(root: Path) -> list[int]:
    """The limits of this process's cgroup and of all its parents, in version 1 or 2."""
    limits = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = ("memory.limit_in_bytes",) if controllers else ("memory.max", "memory.high")
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            limits += [_number(_text(root / "sys/fs/cgroup" / controllers / folder / file)) for file in files]
    return [limit for limit in limits if limit]


def _number(text: str) -> int:
    """0 for "max", "[N/A]" and the like."""
    return int(text) if text.strip().isdecimal() else 0


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout
    return ""

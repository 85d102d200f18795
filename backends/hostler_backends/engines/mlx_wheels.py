"""The Macs for which MLX has no wheel. The markers in pyproject.toml leave MLX out on the same ones."""

import platform

_DARWIN_OF_MACOS_14 = 23


def why_no_mlx_wheel() -> str | None:
    """Says why MLX can't be installed on this Mac, and what to do instead. It is None where it can be."""
    system = platform.uname()
    if system.system != "Darwin":
        return None
    if system.machine != "arm64":
        return (
            "MLX needs Apple Silicon, and this Python is built for Intel. Use GGUF models, or on Apple Silicon "
            "install Hostler again with an arm64 Python."
        )
    # The kernel's version is used because macOS tells a Python that was built with an old SDK that it is 10.16.
    if int(system.release.partition(".")[0]) < _DARWIN_OF_MACOS_14:
        return "MLX needs macOS 14 or later. Use GGUF models, or update macOS and install Hostler again."
    return None

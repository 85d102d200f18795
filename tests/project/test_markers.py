"""Which machines get MLX: by pyproject.toml's markers, and by the advice for a missing engine."""

import platform
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from hostler_backends.engines import ENGINES, choose_engine
from hostler_backends.models.info import Format, ModelError, Task

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
WITH_EXTRA = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["mlx"]
CONSTRAINTS = (ROOT / "constraints.txt").read_text().splitlines()
MLX = {"mlx", "mlx-lm"}


def mac(release, machine="arm64"):
    version = f"Darwin Kernel Version {release}: Mon Apr 22 20:49:37 PDT 2024; root:xnu-8796.141.3~1/RELEASE"
    return platform.uname_result("Darwin", "mac", release, version, machine)


def mlx_among(requirements, system):
    environment = {
        "sys_platform": system.system.lower(),
        "platform_system": system.system,
        "platform_release": system.release,
        "platform_version": system.version,
        "platform_machine": system.machine,
    }
    parsed = map(Requirement, requirements)
    return {each.name for each in parsed if not each.marker or each.marker.evaluate(environment)} & MLX


def advice_on(system, monkeypatch):
    monkeypatch.setattr(platform, "uname", lambda: system)
    monkeypatch.setattr(ENGINES["mlx-lm"], "installed", lambda env: False)
    with pytest.raises(ModelError) as error:
        choose_engine(Format.MLX, Task.CHAT, None, {})
    return str(error.value)


@pytest.mark.parametrize(
    ("system", "lacking"),
    [
        (mac("20.6.0"), "macOS 14"),
        (mac("21.6.0"), "macOS 14"),
        (mac("22.6.0"), "macOS 14"),
        (mac("24.6.0", "x86_64"), "Apple Silicon"),
    ],
)
def test_a_mac_without_a_wheel_is_not_asked_to_install_mlx(monkeypatch, system, lacking):
    assert mlx_among(WITH_EXTRA, system) == set()
    advice = advice_on(system, monkeypatch)
    assert f"MLX needs {lacking}" in advice
    assert "pip install" not in advice


@pytest.mark.parametrize("release", ["23.0.0", "25.2.0", "27.0.0"])
def test_a_newer_mac_gets_mlx_at_the_pinned_version(monkeypatch, release):
    assert mlx_among(PROJECT["dependencies"], mac(release)) == mlx_among(CONSTRAINTS, mac(release)) == MLX
    assert "pip install" in advice_on(mac(release), monkeypatch)


def test_linux_gets_mlx_with_the_extra():
    linux = platform.uname_result("Linux", "box", "6.8.0-45-generic", "#45~22.04.1-Ubuntu SMP", "x86_64")
    assert mlx_among(PROJECT["dependencies"], linux) == set()
    assert mlx_among(WITH_EXTRA, linux) == mlx_among(CONSTRAINTS, linux) == MLX


def test_no_marker_reads_the_kernels_release():
    """Many versions of pip raise on comparing a Linux kernel's, even after a test of the platform that failed."""
    assert [line for line in WITH_EXTRA + CONSTRAINTS if "platform_release" in line] == []

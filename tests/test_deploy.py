"""The service files, with their marked paths filled in."""

import configparser
import plistlib
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hostler.config import Settings
from support import real
from support.harness import client, free_port, listening, stop, wait_until

DEPLOY = Path(__file__).parents[1] / "deploy"
PROGRAM = str(Path(sys.executable).with_name("hostler"))


def filled(name, folder):
    text = (DEPLOY / name).read_text().replace("/PATH/TO/hostler.log", f"{folder}/log")
    return text.replace("/PATH/TO/hostler", PROGRAM).replace("/PATH/TO/llama-server-folder", str(folder))


def launchd(folder):
    plist = plistlib.loads(filled("launchd/local.hostler.plist", folder).encode())
    assert plist["ProcessType"] == "Interactive"
    return plist["ProgramArguments"], plist["EnvironmentVariables"], plist["ExitTimeOut"]


def systemd(folder):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(filled("systemd/hostler.service", folder))
    service = unit["Service"]
    assert service["KillMode"] == "mixed"
    env = dict(each.split("=") for each in shlex.split(service["Environment"]))
    return shlex.split(service["ExecStart"]), env, int(service["TimeoutStopSec"])


@pytest.mark.parametrize("manager", [launchd, systemd])
def test_the_command_serves_with_only_the_files_environment(lab, manager):
    command, env, stop_timeout = manager(lab.folder)
    assert stop_timeout >= Settings().drain_timeout + 10
    port, config = free_port(), lab.home / ".config/hostler/config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text(f"listen: 127.0.0.1:{port}\nmodels: {{m: {lab.scripted().variant()}}}")
    process = subprocess.Popen(command, env={**env, "HOME": lab.home}, cwd="/")
    lab.stack.callback(stop, process)
    wait_until(lambda: listening(port))
    with client() as http:
        assert (
            http.post(f"http://127.0.0.1:{port}/v1/completions", json={"model": "m", "prompt": "x"}).status_code == 200
        )
    process.terminate()
    assert process.wait(20) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        real.lacking("systemd-analyze is not installed")
    unit = tmp_path / "hostler.service"
    unit.write_text(filled("systemd/hostler.service", tmp_path))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert "hostler.service" not in result.stderr

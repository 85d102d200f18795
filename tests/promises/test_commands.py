"""The released commands, their flags and their exit statuses."""

import re

import pytest

from support.harness import config_text

# The words of each command's usage line: its flags, its arguments and their choices.
USAGE = {
    "serve": "--config --listen --env-file --log-file SOURCE",
    "check": "--config",
    "models": "--config --json",
    "inspect": "--config --json --context --kv-bits 16 8 4 SOURCE",
    "pull": "--config REPO QUANT",
    "load": "--config --url MODEL",
    "unload": "--config --url MODEL",
    "caches": "--config --clear",
    "bench": "--config --json --url --prompt-tokens --output-tokens --rounds --concurrency MODEL",
    "status": "--config --url --json --watch",
    "logs": "--config --url -f --follow MODEL",
    "service": "--config --manager launchd systemd --system --print install uninstall restart status",
    "doctor": "--config",
    "completion": "bash zsh",
}


@pytest.mark.parametrize("command", USAGE)
def test_a_command_has_its_flags(lab, command):
    result = lab.command(command, "--help")
    assert result.returncode == 0, result.stderr
    # Descriptions are left out, because one may name a flag that is gone.
    usage = result.stdout.partition("\n\n")[0]
    options = re.findall(r"^  (-\S+(?: \S+)*)", result.stdout, re.MULTILINE)
    offered = re.findall(r"[\w-]+", " ".join([usage, *options]))
    assert set(USAGE[command].split()) <= set(offered)


def test_the_version_is_printed(lab):
    assert re.match(r"hostler \d+\.\d+", lab.command("--version").stdout)


def test_exit_statuses(lab):
    assert lab.command("check").returncode == 0
    assert lab.command("check", "--config", "absent.yaml").returncode == 1
    assert lab.command("check", "--no-such-flag").returncode == 2
    assert lab.command("service", "status", "--manager", "systemd").returncode == 3


def test_the_environment_names_the_config_and_the_key(lab):
    hostler = lab.hostler(api_keys=["sesame"], models={"m": lab.scripted().variant()})
    (lab.folder / "named.yaml").write_text(config_text(listen=hostler.url))
    env = {"HOSTLER_CONFIG": "named.yaml", "HOSTLER_API_KEY": "sesame"}
    assert lab.command("load", "m", env=env).returncode == 0
    assert len(hostler.workers("ready")) == 1
    assert lab.command("unload", "m", "--url", hostler.url, env=env).returncode == 0
    assert hostler.workers("ready") == []

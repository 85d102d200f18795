"""Pairs two running Hostlers with the commands, as a user would."""

import re

import yaml

from support.harness import free_port


def start_host(lab, **config):
    """A Hostler on a machine of its own, whose port for paired machines will be on loopback."""
    return lab.machine().hostler(**{"pair_listen": f"127.0.0.1:{free_port()}", **config})


def command(hostler, *arguments):
    key = hostler.http.headers.get("authorization", "").removeprefix("Bearer ")
    return hostler.lab.command(*arguments, "--url", hostler.url, env={"HOSTLER_API_KEY": key})


def token_of(host):
    result = command(host, "pair")
    assert result.returncode == 0, result.stderr
    return re.search(r"^hostler join (\S+)$", result.stdout, re.MULTILINE)[1]


def pair(host, guest, name="box"):
    result = command(guest, "join", token_of(host), "--name", name)
    assert result.returncode == 0, result.stderr
    return result


def problem_of(guest, name="box"):
    return next(machine["problem"] for machine in guest.status()["machines"] if machine["name"] == name)


def restart(hostler):
    """Stops a Hostler, and returns a new one with the same home and config."""
    hostler.process.terminate()
    hostler.process.wait(20)
    return hostler.lab.hostler(**yaml.safe_load(hostler.config.read_text()))

"""Hostler as a systemd service, on Linux."""

import os
import re
from pathlib import Path

from .launch import Launch
from .manager import Manager, run

_UNIT = "hostler.service"


class Systemd(Manager):
    """Writes the service's unit file, and controls the service with `systemctl`."""

    @property
    def file(self) -> Path:
        if self.system:
            return Path("/etc/systemd/system") / _UNIT
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or self.home / ".config")
        return config_home / "systemd/user" / _UNIT

    @property
    def log(self) -> str:
        return "`journalctl -u hostler`" if self.system else "`journalctl --user -u hostler`"

    def render(self, launch: Launch) -> str:
        target = "multi-user.target" if self.system else "default.target"
        lines = [*self._unit_section(), "", *self._service_section(launch), "", "[Install]", f"WantedBy={target}"]
        return "\n".join(lines) + "\n"

    def start(self) -> None:
        self._refresh()
        self._systemctl("enable", _UNIT)
        self._systemctl("restart", _UNIT)

    def restart(self) -> None:
        self._refresh()
        self._systemctl("restart", _UNIT)

    def _refresh(self) -> None:
        self._systemctl("daemon-reload")
        self._systemctl("reset-failed", _UNIT, may_fail=True)

    def stop(self) -> None:
        self._systemctl("disable", "--now", _UNIT)

    def state(self) -> tuple[bool, str]:
        facts = {}
        for line in self._systemctl("show", "--property=ActiveState,SubState,MainPID", _UNIT).splitlines():
            name, _, value = line.partition("=")
            facts[name] = value
        running = facts.get("ActiveState") == "active"
        description = f"{facts.get('ActiveState')} ({facts.get('SubState')})"
        if running:
            description += f", pid {facts.get('MainPID')}"
        return running, description

    def _unit_section(self) -> list[str]:
        lines = ["[Unit]", "Description=Hostler, one endpoint over local models"]
        if self.system:
            lines += ["Wants=network-online.target", "After=network-online.target"]
        lines += [
            "# A taken port or a bad config is not tried for ever.",
            "StartLimitIntervalSec=60",
            "StartLimitBurst=10",
        ]
        return lines

    def _service_section(self, launch: Launch) -> list[str]:
        lines = [
            "[Service]",
            "Type=notify",
            f"ExecStart={_command_line(launch.command)}",
            "ExecReload=/bin/sh -c 'kill -HUP ${MAINPID}'",
        ]
        for name, value in launch.environment.items():
            lines.append("Environment=" + _quote(f"{name}={value}"))
        if launch.user:
            lines.append(f"User={launch.user}")
        lines += [
            "Restart=on-failure",
            "RestartSec=2",
            "WatchdogSec=60",
            "# SIGTERM goes to Hostler alone, which drains, saves caches and then stops its workers.",
            "KillMode=mixed",
            f"TimeoutStopSec={launch.stop_seconds}",
            "# A worker that runs out of memory is Hostler's to restart.",
            "OOMPolicy=continue",
            "# NoNewPrivileges, and all that implies it, would keep CUDA from loading its kernel module.",
        ]
        if self.system:
            lines += ["ProtectSystem=full", "ProtectControlGroups=yes"]
        return lines

    def _systemctl(self, *arguments: str, may_fail: bool = False) -> str:
        scope = [] if self.system else ["--user"]
        return run("systemctl", *scope, *arguments, may_fail=may_fail)


def _command_line(command: tuple[str, ...]) -> str:
    """Writes a command in the syntax of ExecStart."""
    # systemd accepts quotes and backslashes in an argument but not in the program's path, so `env` runs such a program.
    if re.search(r"""['"\\]""", command[0]):
        command = ("/usr/bin/env", *command)
    program, *arguments = command
    # systemd expands variables in the arguments, where "$$" stands for a dollar sign.
    literal_arguments = [argument.replace("$", "$$") for argument in arguments]
    return " ".join(_quote(word) for word in (program, *literal_arguments))


def _quote(word: str) -> str:
    """Quotes one word for a unit file, in which "%" would begin a specifier."""
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'

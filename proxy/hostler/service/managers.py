"""systemd and launchd: each one's file, and the commands that it takes."""

import os
import plistlib
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from ..config import ConfigError
from .launch import Launch


@dataclass(frozen=True)
class Manager(ABC):
    system: bool
    home: Path

    @property
    @abstractmethod
    def file(self) -> Path: ...

    @property
    @abstractmethod
    def log(self) -> str:
        """Where to find it."""

    @abstractmethod
    def render(self, launch: Launch) -> str: ...

    @abstractmethod
    def start(self) -> None:
        """Now and at each boot or login, in the place of one that runs."""

    @abstractmethod
    def stop(self) -> None: ...

    @abstractmethod
    def state(self) -> tuple[bool, str]:
        """Whether it runs, and the manager's words for that."""

    def prepare(self) -> list[Path]:
        """The files of the service's user that must be there before it starts."""
        return []


class Systemd(Manager):
    @property
    def file(self) -> Path:
        own = Path(os.environ.get("XDG_CONFIG_HOME") or self.home / ".config") / "systemd/user"
        return (Path("/etc/systemd/system") if self.system else own) / "hostler.service"

    def render(self, launch: Launch) -> str:
        program, *arguments = launch.command
        if re.search(r"""['"\\]""", program):  # systemd takes these in an argument, but not in a program's path
            program, arguments = "/usr/bin/env", [program, *arguments]
        lines = [
            "[Unit]",
            "Description=Hostler, one endpoint over local models",
            *(["After=network.target"] if self.system else []),
            "# A taken port or a bad config is not tried for ever.",
            "StartLimitIntervalSec=60",
            "StartLimitBurst=10",
            "",
            "[Service]",
            "Type=notify",
            f"ExecStart={' '.join(map(_quoted, (program, *(each.replace('$', '$$') for each in arguments))))}",
            "ExecReload=/bin/sh -c 'kill -HUP ${MAINPID}'",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in launch.environment.items()),
            *([f"User={launch.user}"] if launch.user else []),
            "Restart=on-failure",
            "RestartSec=2",
            "WatchdogSec=60",
            "# SIGTERM goes to Hostler alone, which drains, saves caches and then stops its workers.",
            "KillMode=mixed",
            f"TimeoutStopSec={launch.stop_seconds}",
            "# A worker that runs out of memory is Hostler's to restart.",
            "OOMPolicy=continue",
            "# Nothing here hides devices or home folders, or forbids the JIT that GPU drivers use.",
            "NoNewPrivileges=yes",
            "LockPersonality=yes",
            "RestrictRealtime=yes",
            "RestrictSUIDSGID=yes",
            *(["ProtectSystem=full", "ProtectControlGroups=yes", "ProtectKernelTunables=yes"] if self.system else []),
            "",
            "[Install]",
            f"WantedBy={'multi-user' if self.system else 'default'}.target",
        ]
        return "\n".join(lines) + "\n"

    def start(self) -> None:
        self._control("daemon-reload")
        self._control("reset-failed", self.file.name, may_fail=True)
        self._control("enable", self.file.name)
        self._control("restart", self.file.name)

    def stop(self) -> None:
        self._control("disable", "--now", self.file.name)

    def state(self) -> tuple[bool, str]:
        shown = self._control("show", "--property=ActiveState,SubState,MainPID", self.file.name)
        facts = dict(line.partition("=")[::2] for line in shown.splitlines())
        running = facts.get("ActiveState") == "active"
        words = f"{facts.get('ActiveState')} ({facts.get('SubState')})"
        return running, f"{words}, pid {facts.get('MainPID')}" if running else words

    def _control(self, *words: str, may_fail: bool = False) -> str:
        return _run("systemctl", *(() if self.system else ["--user"]), *words, may_fail=may_fail)

    @property
    def log(self) -> str:
        return f"`journalctl {'' if self.system else '--user '}-u hostler`"


class Launchd(Manager):
    _LABEL = "local.hostler"

    @property
    def file(self) -> Path:
        return (
            Path("/Library/LaunchDaemons") if self.system else self.home / "Library/LaunchAgents"
        ) / f"{self._LABEL}.plist"

    @property
    def _log(self) -> Path:
        return self.home / "Library/Logs/hostler.log"

    @property
    def _domain(self) -> str:
        return "system" if self.system else f"gui/{os.getuid()}"

    @property
    def log(self) -> str:
        return str(self._log)

    def prepare(self) -> list[Path]:
        return [self._log]

    def render(self, launch: Launch) -> str:
        job = {
            "Label": self._LABEL,
            "ProgramArguments": [*launch.command, "--log-file", str(self._log)],  # launchd rotates nothing
            "EnvironmentVariables": dict(launch.environment),
            "RunAtLoad": True,
            "KeepAlive": True,
            "ProcessType": "Interactive",  # any other is throttled to a fraction of its speed
            "ExitTimeOut": launch.stop_seconds,
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
            **({"UserName": launch.user} if launch.user else {}),
        }
        return plistlib.dumps(job, sort_keys=False).decode()

    def start(self) -> None:
        self.stop()
        _run("launchctl", "enable", f"{self._domain}/{self._LABEL}")
        _run("launchctl", "bootstrap", self._domain, str(self.file))

    def stop(self) -> None:
        """bootout returns while the job still drains, and until it has gone the job can't be loaded again."""
        if self._described():
            _run("launchctl", "bootout", f"{self._domain}/{self._LABEL}", may_fail=True)
        while self._described():  # launchd kills it after its ExitTimeOut
            time.sleep(0.2)

    def state(self) -> tuple[bool, str]:
        facts = dict(re.findall(r"^\t(state|pid|last exit code) = (.+)$", self._described(), re.MULTILINE))
        words = ", ".join(value if name == "state" else f"{name} {value}" for name, value in facts.items())
        return facts.get("state") == "running", words or "not loaded"

    def _described(self) -> str:
        return _run("launchctl", "print", f"{self._domain}/{self._LABEL}", may_fail=True)


MANAGERS: dict[str, type[Manager]] = {"systemd": Systemd, "launchd": Launchd}
NATIVE = "launchd" if sys.platform == "darwin" else "systemd"


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _run(*command: str, may_fail: bool = False) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError:
        raise ConfigError(
            f"{command[0]} was not found. Name this machine's manager with --manager, or use --print."
        ) from None
    if result.returncode and not may_fail:
        raise ConfigError(f"`{' '.join(command)}` failed: {result.stderr.strip() or result.returncode}")
    return "" if result.returncode else result.stdout

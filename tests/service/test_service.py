"""The service files, the managers' commands, and what a running Hostler tells its machine.

launchd is not here, so its plists are checked against launchd.plist(5) and its commands against a stand-in.
"""

import os
import plistlib
import shlex
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from hostler.config import ConfigError
from hostler.config.variables import read_variables, write_variables
from hostler.service import host, launchd
from hostler.service.launch import Launch
from hostler.service.managers import MANAGERS
from support import real
from support.harness import HOSTLER, alive, client, config_text, free_port, listening, stop, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
FILES = {"systemd": "hostler.service", "launchd": "local.hostler.plist"}
AWKWARD = 'my 100% "A&B" $HOME'
PLIST_TYPES = {
    "Label": str,
    "ProgramArguments": list,
    "EnvironmentVariables": dict,
    "RunAtLoad": bool,
    "KeepAlive": bool,
}
PLIST_TYPES |= {
    "ProcessType": str,
    "ExitTimeOut": int,
    "StandardOutPath": str,
    "StandardErrorPath": str,
    "UserName": str,
}
# Each keeps a record of its calls, and answers in the form that the real one does.
STAND_INS = {
    "systemctl": "case $* in *show*) printf 'MainPID=42\\nActiveState=active\\nSubState=running\\n';; esac",
    "launchctl": """case $1 in
        bootstrap) touch "$0.loaded";;
        bootout) rm "$0.loaded";;
        print) [ -e "$0.loaded" ] || exit 113
            printf 'gui/501/local.hostler = {\\n\\tstate = running\\n\\tpid = 42\\n'
            printf '\\tendpoints = {\\n\\t\\tstate = active\\n\\t}\\n}\\n';;
    esac""",
}


def example(manager):
    """A service file with placeholders for its paths, as deploy/ has it."""
    home = Path("/PATH/TO/HOME")
    command = ("/PATH/TO/hostler", "serve", "--env-file", f"{home}/.config/hostler/env")
    return MANAGERS[manager](False, home).render(
        Launch(command, {"PATH": "/PATH/TO/llama.cpp:/usr/bin:/bin"}, 45, home)
    )


@pytest.mark.parametrize("manager", FILES)
def test_the_files_in_deploy_are_what_the_command_writes(manager):
    assert (DEPLOY / manager / FILES[manager]).read_text() == example(manager)


def parsed(manager, text):
    """The command and the environment that a service file states."""
    if manager == "launchd":
        plist = plistlib.loads(text.encode())
        assert {key: type(value) for key, value in plist.items()}.items() <= PLIST_TYPES.items()
        assert (plist["ProcessType"], plist["KeepAlive"], plist["ExitTimeOut"]) == ("Interactive", True, 45)
        return plist["ProgramArguments"], plist["EnvironmentVariables"]
    lines = [line.replace("%%", "%").partition("=") for line in text.splitlines()]
    (command,) = (shlex.split(value.replace("$$", "$")) for name, _, value in lines if name == "ExecStart")
    return command, dict(shlex.split(value)[0].split("=", 1) for name, _, value in lines if name == "Environment")


@pytest.fixture
def env(lab):
    tools = lab.folder / "tools"
    tools.mkdir()
    for name, script in STAND_INS.items():
        (tools / name).write_text(f'#!/bin/sh\necho "$*" >> "$0.calls"\n{script}\n')
        (tools / name).chmod(0o755)
    return {"PATH": f"{tools}:/usr/bin:/bin", "HF_HOME": str(lab.folder / AWKWARD), "MY_KEY": "se'sa$me"}


@pytest.mark.parametrize("manager", FILES)
def test_an_installed_service_serves_with_only_what_was_recorded(lab, env, manager):
    port = free_port()
    config = lab.folder / f"{AWKWARD}.yaml"
    config.write_text(
        config_text(listen=f"127.0.0.1:{port}", api_keys=["${MY_KEY}"], models={"m": lab.scripted().variant()})
    )

    def service(*words):
        return lab.command("service", *words, "--manager", manager, "--config", config.name, env=env)

    assert service("status").returncode == 3
    before = set(lab.home.rglob("*"))
    printed = service("install", "--print").stdout
    assert set(lab.home.rglob("*")) == before
    assert service("install").returncode == 0
    (file,) = lab.home.rglob(FILES[manager])
    assert file.read_text() == printed
    assert "sa$me" not in printed
    assert stat.S_IMODE((lab.home / ".config/hostler/env").stat().st_mode) == 0o600

    command, recorded = parsed(manager, printed)
    assert recorded["HF_HOME"] == env["HF_HOME"]
    lab.stack.callback(stop, subprocess.Popen(command, env={**recorded, "HOME": lab.home}, cwd="/"))
    wait_until(lambda: listening(port))
    with client(headers={"x-api-key": env["MY_KEY"]}) as http:
        assert (
            http.post(f"http://127.0.0.1:{port}/v1/completions", json={"model": "m", "prompt": "x"}).status_code == 200
        )

    assert lab.command("status", "--config", config).returncode == 0  # in a shell without the key
    assert "pid 42" in service("status").stdout
    assert service("restart").returncode == 0
    assert (service("uninstall").returncode, file.exists()) == (0, False)
    (calls,) = (lab.folder / "tools").glob("*.calls")
    verbs = [line.removeprefix("--user ").split()[0] for line in calls.read_text().splitlines()]
    starts = {"systemd": ["daemon-reload", "reset-failed", "enable", "restart"], "launchd": ["enable", "bootstrap"]}[
        manager
    ]
    stops = {"systemd": ([], ["disable"]), "launchd": (["bootout"], ["bootout"])}[manager]
    restarts = [verb for verb in starts if verb != "enable"]
    assert [verb for verb in verbs if verb not in ("show", "print")] == [*starts, *stops[0], *restarts, *stops[1]]


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
@pytest.mark.parametrize("scope", [[], ["--system"]])
def test_systemd_accepts_the_unit(lab, env, scope):
    if not shutil.which("systemd-analyze"):
        real.lacking("systemd-analyze is not installed")
    config = lab.folder / f"{AWKWARD}.yaml"
    config.touch()
    unit = lab.folder / "hostler.service"
    unit.write_text(lab.command("service", "install", "--print", "--config", config, *scope, env=env).stdout)
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "hostler.service" not in result.stderr, result.stderr


def test_systemd_hears_of_readiness_of_life_and_of_the_end(lab, tmp_path_factory):
    worker = lab.scripted()
    path = tmp_path_factory.mktemp("s") / "n"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(path))
        systemd.settimeout(30)
        hostler = lab.hostler(
            models={"m": worker.variant()}, env={"NOTIFY_SOCKET": str(path), "WATCHDOG_USEC": "400000"}
        )
        assert sorted(systemd.recv(100) for _ in range(3)) == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        hostler.chat()
        while True:  # the socket holds only ten messages
            systemd.setblocking(False)
            try:
                systemd.recv(100)
            except BlockingIOError:
                break
        systemd.settimeout(30)
        hostler.process.terminate()
        wait_until(lambda: systemd.recv(100) == b"STOPPING=1")
    assert "NOTIFY_SOCKET" not in worker.seen("start")[0]["env"]


def test_the_variables_file_loses_nothing(tmp_path):
    file = tmp_path / "env"
    file.write_text("# mine\nA=a#b\\c\nexport B='two words'\nC=old\n")
    write_variables(file, {"C": "it's"})
    assert read_variables(file) == {"A": "a#b\\c", "B": "two words", "C": "it's"}
    assert file.read_text().startswith("# mine\n")


def test_an_install_that_fails_leaves_no_service(lab):
    result = lab.command("service", "install", "--manager", "launchd", env={"PATH": "/nowhere"})
    assert (result.returncode, list(lab.home.rglob("*.plist"))) == (1, [])


def test_a_unit_that_does_not_start_is_not_left_enabled(lab, env):
    systemctl = lab.folder / "tools/systemctl"
    systemctl.write_text('#!/bin/sh\necho "$2" >> "$0.calls"\n[ "$2" != restart ]\n')
    result = lab.command("service", "install", "--manager", "systemd", env=env)
    assert result.returncode == 1
    assert "journalctl" in result.stderr
    assert list(lab.home.rglob("*.service")) == []
    assert systemctl.with_suffix(".calls").read_text().split()[-2:] == ["restart", "disable"]


def test_a_job_that_launchd_will_not_give_up_is_an_error(lab, env, monkeypatch):
    (lab.folder / "tools/launchctl").write_text("#!/bin/sh\necho still here\n")
    monkeypatch.setenv("PATH", env["PATH"])
    monkeypatch.setattr(launchd, "_STOP_TIMEOUT_SECONDS", 0)
    with pytest.raises(ConfigError, match="launchd still has"):
        launchd.Launchd(False, lab.home).stop()


def test_serve_reads_the_services_variables_unless_the_shell_has_them(lab):
    (lab.home / ".config/hostler").mkdir(parents=True)
    (lab.home / ".config/hostler/env").write_text("ONE=file1\nTWO=file2\n")
    hostler = lab.hostler(api_keys=["own", "${ONE}", "${TWO}"], env={"TWO": "shell2"})
    with client(base_url=hostler.url) as http:
        answers = [http.get("/metrics", headers={"x-api-key": key}) for key in ("file1", "file2", "shell2")]
    assert [each.status_code for each in answers] == [200, 401, 200]


def test_a_service_gets_the_variables_of_a_config_yml(lab, env):
    folder = lab.home / ".config/hostler"
    folder.mkdir(parents=True)
    (folder / "config.yml").write_text('api_keys: ["${MY_KEY}"]')
    assert lab.command("service", "install", "--manager", "systemd", env=env).returncode == 0
    assert read_variables(folder / "env")["MY_KEY"] == env["MY_KEY"]


def test_other_commands_take_any_variable_from_the_services_file(lab):
    hostler = lab.hostler(api_keys=["sesame"])
    folder = lab.home / ".config/hostler"
    folder.mkdir(parents=True)
    (folder / "env").write_text("HOSTLER_API_KEY=sesame\n")
    assert lab.command("status", "--url", hostler.url).returncode == 0


def test_a_log_file_stays_bounded(lab):
    log = lab.folder / "hostler.log"
    log.write_bytes(b"x" * 11 * 2**20)
    process = subprocess.Popen([*HOSTLER, "serve", "--listen", "127.0.0.1:0", "--log-file", log], env=lab.env)
    lab.stack.callback(stop, process)
    wait_until(lambda: log.with_suffix(".log.1").exists() and log.exists() and "Models:" in log.read_text()[:1000])
    process.terminate()
    process.wait(20)
    assert "stopping" in log.read_text()[:1000]


def test_a_mac_is_kept_awake_only_while_requests_run(tmp_path, monkeypatch):
    (tmp_path / "caffeinate").write_text('#!/bin/sh\necho "$$ $*" > "$0.call"\nexec /bin/sleep 60\n')
    (tmp_path / "caffeinate").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(sys, "platform", "darwin")
        mac = host.Host()
    call = tmp_path / "caffeinate.call"
    mac.tick(busy=False)
    mac.tick(busy=True)
    pid, *words = wait_until(lambda: call.exists() and call.read_text()).split()
    assert (words, alive(int(pid))) == (["-i", "-w", str(os.getpid())], True)
    monkeypatch.setattr(host, "_AWAKE_SECONDS", 0)
    mac.tick(busy=False)
    assert not alive(int(pid))

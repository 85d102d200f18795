"""Takes a Hostler service through its life under the real systemd. It runs as root, and only inside the guest."""

import json
import os
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

HOME = Path("/home/tester")
CONFIG = HOME / ".config/hostler/config.yaml"
UNITS = HOME / ".config/systemd/user"
ENVIRONMENT = {"HOME": str(HOME), "PATH": "/opt/llama.cpp/bin:/usr/bin:/usr/sbin", "XDG_RUNTIME_DIR": "/run/user/1000"}
WATCHDOG_SECONDS = 20
QUESTION = [{"role": "user", "content": "Tell me about the horse, and about the river."}]


def run(*command, as_root=False, check=True):
    identity = {} if as_root else {"user": "tester", "group": "tester", "extra_groups": []}
    env = ENVIRONMENT | ({"SUDO_USER": "tester"} if as_root else {})
    result = subprocess.run(command, env=env, capture_output=True, text=True, **identity)
    assert not (check and result.returncode), result
    return result


def service(*words, **options):
    return run("python3", "-m", "hostler", "service", *words, **options)


def systemctl(*words, **options):
    return run("systemctl", "--user", *words, "hostler", **options).stdout.strip()


def shown(name):
    return systemctl("show", "--value", f"--property={name}")


def journal():
    return run("journalctl", "--no-pager", "_UID=1000", as_root=True).stdout


def call(path, body=None):
    data = body and json.dumps(body).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:7420{path}", data, timeout=300) as reply:
        return json.load(reply)


def chat(messages=QUESTION):
    body = {"model": "m", "messages": messages, "max_tokens": 8, "temperature": 0}
    return call("/v1/chat/completions", body)["choices"][0]["message"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.5)


def wait_for_successor(pid):
    wait_until(lambda: shown("MainPID") not in ("0", pid) and shown("ActiveState") == "active")


def install_and_notify():
    service("install")
    # systemctl has returned, so systemd has been told that Hostler is ready.
    assert call("/health") == {"status": "ok"}
    assert (shown("Type"), shown("WatchdogUSec"), systemctl("is-enabled")) == ("notify", "1min", "enabled")
    assert "active (running)" in service("status").stdout
    assert len(chat()["content"]) == 8


def reload():
    pid = shown("MainPID")
    systemctl("reload")
    wait_until(lambda: "the config was reloaded" in journal())
    assert shown("MainPID") == pid


def crash():
    pid = shown("MainPID")
    (worker,) = call("/hostler/status")["workers"]
    os.kill(int(pid), signal.SIGKILL)
    wait_for_successor(pid)
    assert not Path(f"/proc/{worker['pid']}").exists()
    assert len(chat()["content"]) == 8


def stop_saves_caches():
    saved = HOME / ".cache/hostler/caches"
    assert not [path for path in saved.rglob("*") if path.is_file() and path.stat().st_size]
    reply = chat()
    systemctl("stop")
    assert (shown("Result"), shown("ExecMainStatus"), service("status", check=False).returncode) == ("success", "0", 3)
    systemctl("start")
    chat([*QUESTION, reply, {"role": "user", "content": "And then?"}])
    assert call("/hostler/requests")["requests"][-1]["cache_source"] == "disk"


def restart_leaves_it_disabled():
    run("mkdir", UNITS / "hostler.service.d")
    (UNITS / "hostler.service.d/sooner.conf").write_text(f"[Service]\nWatchdogSec={WATCHDOG_SECONDS}\n")
    systemctl("disable")
    pid = shown("MainPID")
    service("restart")
    assert shown("MainPID") not in ("0", pid)
    assert systemctl("is-enabled", check=False) == "disabled"


def watchdog():
    pid = shown("MainPID")
    began = int(shown("ExecMainStartTimestampMonotonic"))
    wait_until(lambda: int(shown("WatchdogTimestampMonotonic")) > began + 2 * WATCHDOG_SECONDS * 10**6)
    assert shown("MainPID") == pid
    os.kill(int(pid), signal.SIGSTOP)
    wait_for_successor(pid)
    assert "Watchdog timeout" in journal()
    assert call("/health") == {"status": "ok"}


def uninstall():
    pid = shown("MainPID")
    service("uninstall")
    assert not (UNITS / "hostler.service").exists()
    assert not Path(f"/proc/{pid}").exists()


def system_wide():
    service("install", "--system", as_root=True)
    assert len(chat()["content"]) == 8
    (worker,) = call("/hostler/status")["workers"]
    assert Path(f"/proc/{worker['pid']}").owner() == "tester"
    service("uninstall", "--system", as_root=True)
    assert not Path(f"/proc/{worker['pid']}").exists()
    assert not list(Path("/etc/systemd/system").rglob("hostler*"))


def main():
    assert Path(__file__) == Path("/opt/checks.py"), "This adds a user and services. Run `make test-systemd`."
    run("useradd", "--create-home", "--uid", "1000", "tester", as_root=True)
    run("loginctl", "enable-linger", "tester", as_root=True)
    wait_until(Path("/run/user/1000/bus").exists)
    run("mkdir", "-p", CONFIG.parent)
    CONFIG.write_text("models:\n  m: {source: /opt/model.gguf, context: 512, args: [--threads, 1]}\n")
    print(run("systemctl", "--version").stdout.splitlines()[0])
    checks = [install_and_notify, reload, crash, stop_saves_caches, restart_leaves_it_disabled, watchdog, uninstall]
    try:
        for check in [*checks, system_wide]:
            check()
            print("passed:", check.__name__)
    except BaseException:
        print(journal()[-5000:])
        raise
    print("All checks passed.")


if __name__ == "__main__":
    main()

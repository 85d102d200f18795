"""`hostler launch`, with stand-ins for the agents that record how they were started."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import files
from support.harness import config_text, free_port, listening, stop, wait_until

pytestmark = pytest.mark.slow

AGENTS = ("claude", "codex", "opencode", "aider")
KEY = "sesame-1234"

# It prints how it was started. Given `wait`, it then echoes each Ctrl-C until its input ends.
STAND_IN = f"""#!{sys.executable} -IS
import json, os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
words = [open(word).read().strip() if word.startswith("/") else word for word in sys.argv[1:]]
print(json.dumps({{"words": words, "env": dict(os.environ), "pid": os.getpid()}}), flush=True)
if "wait" in words:
    sys.stdin.read()
sys.exit(7 if "fail" in words else 0)
"""


@pytest.fixture(autouse=True)
def stand_ins(lab):
    folder = lab.folder / "bin"
    folder.mkdir()
    for name in AGENTS:
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    # The engine of a model file is never started here, but it must be found.
    (folder / "llama-server").write_text("#!/bin/sh\n")
    (folder / "llama-server").chmod(0o755)
    lab.env = {name: value for name, value in lab.env.items() if not name.lower().endswith("_proxy")}
    lab.env["PATH"] = f"{folder}:/usr/bin:/bin"


def write_config(lab, port, **config):
    path = lab.folder / "config.yaml"
    path.write_text(config_text(listen=f"127.0.0.1:{port}", **config))
    return path


def launch_and_wait(lab, *arguments):
    """Starts a launch as a terminal's foreground job would be, and returns it with its agent's record."""
    command = [*lab.program, "launch", "codex", *map(str, arguments), "--", "wait"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = lab.stack.enter_context(subprocess.Popen(command, env=lab.env, text=True, process_group=0, **pipes))
    lab.stack.callback(stop, process)
    return process, json.loads(process.stdout.readline())


def test_the_manual_has_what_is_printed(lab):
    manual = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    worker = lab.scripted()
    hostler = lab.hostler(models={"qwen3-8b": worker.variant(context=32768)})
    for agent in AGENTS:
        printed = lab.command("launch", agent, "--url", hostler.url, "--print").stdout
        assert f"```sh\n{printed.replace(hostler.url, 'http://localhost:7420')}```" in manual
    assert worker.seen("start") == []


@pytest.mark.parametrize("agent", AGENTS)
def test_what_is_printed_is_what_is_run_and_only_the_environment_has_the_key(lab, agent):
    name = """org/it's "$odd" #1?"""
    hostler = lab.hostler(api_keys=[KEY], models={name: lab.scripted().variant(context=65536)})
    env = {"HOSTLER_API_KEY": KEY, "TMPDIR": str(lab.folder)}
    passed_on = ["--model", "two words", "--", "--print"]
    printed = lab.command("launch", agent, "--url", hostler.url, "--print", "--", *passed_on, env=env)
    launched = lab.command("launch", agent, "--url", hostler.url, "--", *passed_on, env=env)
    by_shell = json.loads(subprocess.check_output(["sh", "-c", printed.stdout], env=lab.env | env))
    by_launch = json.loads(launched.stdout)

    assert by_launch["words"] == by_shell["words"]
    assert by_launch["words"][-4:] == passed_on
    for record in (by_shell, by_launch):
        for set_by_shell in ("PWD", "OLDPWD", "SHLVL", "_"):
            record["env"].pop(set_by_shell, None)
    assert by_launch["env"] == by_shell["env"]
    assert KEY not in printed.stdout + printed.stderr + launched.stderr + str(by_launch["words"])
    assert launched.stderr == f"Loading {name}.\n"
    assert len(hostler.workers("ready")) == 1
    assert KEY not in hostler.whole_log()


def test_print_asks_for_a_key_that_only_the_config_has(lab):
    config = write_config(lab, free_port(), api_keys=[KEY], models={"m": lab.scripted().variant()})
    printed = lab.command("launch", "claude", "--config", config, "--print")
    assert "Set HOSTLER_API_KEY" in printed.stderr
    assert KEY not in printed.stdout + printed.stderr
    printed = lab.command("launch", "claude", "--config", config, "--print", env={"HOSTLER_API_KEY": KEY})
    assert "Set HOSTLER_API_KEY" not in printed.stderr


def test_the_agent_gets_the_configs_key_and_none_of_the_services_secrets(lab):
    variables = lab.home / ".config/hostler/env"
    variables.parent.mkdir(parents=True)
    variables.write_text(f"SERVICE_KEY={KEY}\n")
    variables.chmod(0o600)
    port = free_port()
    config = write_config(lab, port, api_keys=["${SERVICE_KEY}"], models={"m": lab.scripted().variant()})
    shell = {"ANTHROPIC_API_KEY": "the user's own", "https_proxy": "http://127.0.0.1:1", "NO_PROXY": "lan"}
    env = json.loads(lab.command("launch", "claude", "--config", config, env=shell).stdout)["env"]
    assert env["HOSTLER_API_KEY"] == KEY
    assert "SERVICE_KEY" not in env
    assert env["no_proxy"] == env["NO_PROXY"] == "lan,127.0.0.1"
    wait_until(lambda: not listening(port))


def test_a_hostler_is_started_and_lasts_until_the_last_agent_has_ended(lab):
    port = free_port()
    worker = lab.scripted()
    config = write_config(lab, port, models={"m": worker.variant()})
    first, _ = launch_and_wait(lab, "--config", config)
    second, _ = launch_and_wait(lab, "--config", config)

    os.killpg(first.pid, signal.SIGINT)
    assert first.stdout.readline() == "interrupted\n"
    first.stdin.close()
    assert first.wait(30) == 0
    assert lab.command("load", "m", "--config", config).returncode == 0
    assert len(worker.seen("start")) == 1

    os.killpg(second.pid, signal.SIGKILL)
    wait_until(lambda: not listening(port) and not listening(int(worker.seen("start")[0]["argv"][-1])))


def test_it_ends_as_its_agent_does_and_leaves_a_hostler_that_it_did_not_start(lab):
    hostler = lab.serving(lab.scripted())
    assert lab.command("launch", "aider", "--url", hostler.url, "--", "fail").returncode == 7
    process, _ = launch_and_wait(lab, "--url", hostler.url)
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
    assert hostler.chat().status_code == 200


def test_the_model_is_the_only_suitable_one_or_the_loaded_one_or_is_asked_for(lab):
    models = {name: lab.scripted().variant(context=32768) for name in "ab"}
    hostler = lab.hostler(models={**models, "plain": str(files.gguf(lab.folder / "plain.gguf"))})
    arguments = ["launch", "claude", "--url", hostler.url, "--print"]
    options = {"env": lab.env, "text": True, "stdout": subprocess.PIPE}

    refused = subprocess.run([*lab.program, *arguments], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)
    assert "could use 2 models. Name one with --model, such as: a, b." in refused.stderr

    keyboard, terminal = pty.openpty()
    lab.stack.callback(os.close, keyboard)
    lab.stack.callback(os.close, terminal)
    os.write(keyboard, b"2\n")
    asked = subprocess.run([*lab.program, *arguments], stdin=terminal, stderr=terminal, **options)
    assert "--model b " in asked.stdout

    hostler.chat("a")
    assert "--model a " in lab.command(*arguments).stdout


def test_a_small_or_unknown_context_gets_a_warning(lab):
    hostler = lab.hostler(models={"small": lab.scripted().variant(context=16384), "vague": lab.scripted().variant()})

    def warning(agent, model):
        return lab.command("launch", agent, "--url", hostler.url, "--model", model, "--print").stderr

    assert "16,384 tokens, and Claude Code needs 32,768" in warning("claude", "small")
    assert warning("aider", "small") == ""
    assert "32,768 tokens are assumed. Set its `context`" in warning("codex", "vague")


def test_a_model_that_cannot_be_used_is_refused_before_the_agent_starts(lab):
    models = {
        "plain": str(files.gguf(lab.folder / "plain.gguf")),
        "gone": str(lab.folder / "gone.gguf"),
        "broken": lab.scripted(fail_at_start="no such kernel").variant(),
    }
    hostler = lab.hostler(models=models)
    reasons = {"plain": "can't call tools", "gone": "gone.gguf", "broken": "no such kernel", "plane": "mean plain"}
    for model, reason in reasons.items():
        result = lab.command("launch", "codex", "--url", hostler.url, "--model", model)
        assert (result.returncode, result.stdout) == (1, "")
        assert reason in result.stderr


def test_what_is_missing_is_named_with_its_fix(lab):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    assert "No Hostler answers" in lab.command("launch", "codex", "--url", url).stderr
    without_agents = {"PATH": str(lab.home)}
    assert "npm install -g @openai/codex" in lab.command("launch", "codex", "--url", url, env=without_agents).stderr
    invalid = lab.command("launch", "codex", "--config", write_config(lab, port, modles={})).stderr
    assert "one can't be started" in invalid
    assert "modles" in invalid
    assert "`listen` has port 0" in lab.command("launch", "codex", "--config", write_config(lab, 0)).stderr
    assert "hostler pull" in lab.command("launch", "codex", "--config", write_config(lab, port)).stderr
    wait_until(lambda: not listening(port))

"""`status`, `logs`, `doctor` and completion."""

import socket
import subprocess

import pytest

from hostler_backends.engines import ENGINES, installation
from hostler_backends.machine import Gpu
from support import files
from support.harness import HOSTLER, TIMED_GAP, config_text, free_port, stop, wait_until


def test_status_says_where_a_requests_time_went_and_why_it_went_there(lab):
    hostler = lab.serving(lab.scripted(gap=TIMED_GAP))
    hostler.chat(script={"silence": 0.1})
    (request,) = hostler.http.get("/hostler/requests").json()["requests"]
    seconds = request["seconds"]
    assert seconds["load"] > 0
    assert seconds["prefill"] >= 0.1
    assert seconds["decode"] >= 1.5 * TIMED_GAP  # Three tokens have two gaps between them.
    assert request["ttft_seconds"] == pytest.approx(seconds["queue"] + seconds["load"] + seconds["prefill"])
    shown = lab.command("status", "--url", hostler.url).stdout
    assert "the only worker for this request" in shown
    assert "\x1b" not in shown


def test_logs_show_and_follow_one_models_lines_as_plain_text(lab):
    models = {name: lab.scripted(says=f"{name} says \x1b[31m sesame").variant() for name in ("m", "other")}
    hostler = lab.hostler(api_keys=["sesame"], models=models)
    hostler.chat("other")
    output = lab.folder / "followed"
    with output.open("w") as file:
        command = [*HOSTLER, "logs", "m", "-f", "--url", hostler.url]
        lab.stack.callback(stop, subprocess.Popen(command, stdout=file, env=lab.env | {"HOSTLER_API_KEY": "sesame"}))
    hostler.chat()
    wait_until(lambda: "outcome=ok" in output.read_text())
    followed = output.read_text()
    assert followed.count(r"m-other-0 m says \x1b[31m [key]") == 1
    assert "other says" not in followed
    assert "says" not in hostler.whole_log()


def test_doctor_gives_the_fix_for_each_finding(lab):
    config = lab.folder / "config.yaml"
    config.write_text(config_text(listen=f"127.0.0.1:{free_port()}", models={"m": lab.scripted().variant()}))
    assert lab.command("doctor", "--config", config).returncode == 0
    with socket.create_server(("127.0.0.1", 0)) as taken:
        taken.settimeout(30)
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        config.write_text(config_text(listen=listen, memory="900TiB", discover=["/no/such"], models={"m": "/no/file"}))
        result = lab.command("doctor", "--config", config)
    assert result.returncode == 1
    for fix in ("--listen", "Lower `memory`", "remove it from `discover`", "/no/file doesn't exist"):
        assert fix in result.stdout


@pytest.mark.parametrize(
    ("devices", "advice"),
    [
        ("  MTL0: Apple M2 (16384 MiB, 16383 MiB free)", None),
        ("  BLAS: OpenBLAS (0 MiB, 0 MiB free)", "no GPU support"),
    ],
)
def test_a_llama_server_is_examined(tmp_path, devices, advice):
    output = f"version: 1.0.0 (build 0, commit unknown)\nAvailable devices:\n{devices}"
    (tmp_path / "llama-server").write_text(f"#!/bin/sh\necho '{output}'\n")
    (tmp_path / "llama-server").chmod(0o755)
    found = ENGINES["llama-server"].examine({"PATH": str(tmp_path)}, Gpu.METAL)[1]
    assert advice in found if advice else found is None


def test_an_old_mlx_is_pointed_out(monkeypatch):
    versions = {"mlx": "0.31.1", "mlx_lm": "0.32.2", "llguidance": "1.9.1"}
    monkeypatch.setattr(installation, "package_versions", lambda name: f"{name}-{versions[name]}.dist-info")
    words, advice = ENGINES["mlx-lm"].examine({}, None)
    assert (words, advice.split(". Run")[0]) == ("0.32.2, on MLX 0.31.1", "MLX before 0.32.2 batches slowly")


def test_bash_completes_commands(lab):
    ask = 'COMP_WORDS=(hostler ser); COMP_CWORD=1; _shtab_hostler; echo "${COMPREPLY[@]}"'
    script = lab.command("completion", "bash").stdout + ask
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == ["serve", "service"]


def test_check_and_doctor_warn_of_what_is_out_of_reach(lab):
    files.gguf(lab.folder / "models/big.gguf")
    servers = {"up": lab.scripted().run().url, "down": lab.scripted().url}
    config = config_text(discover=["absent", "models"], servers=servers, defaults={"env": {"PATH": "/no/such"}})
    (lab.folder / "config.yaml").write_text(config.replace("defaults:", "defaults:\n  engine: llama-server"))
    checked, examined = (lab.command(name, "--config", "config.yaml") for name in ("check", "doctor"))
    said = " ".join((checked.stdout + examined.stdout).split())
    assert checked.returncode == 0
    for words in ("absent is missing", "big-gguf can't be served", "up lists 1 model", "down can't be reached"):
        assert words in said


def test_a_running_hostler_is_reached_whatever_else_is_wrong_with_the_config(lab):
    (lab.home / ".config/hostler").mkdir(parents=True)
    (lab.home / ".config/hostler/env").write_text("not a variable\n")
    hostler = lab.hostler()
    (lab.folder / "config.yaml").write_text(f"listen: {hostler.url.removeprefix('http://')}\nmodles: ${{}}")
    assert lab.command("status", "--config", "config.yaml").returncode == 0

"""An engine that lacks a flag or a route loses that one feature, and says so."""

import os
import re
import shlex
import shutil

import pytest

from hostler_backends.engines import ENGINES
from hostler_backends.engines.llama_server_build import Build
from support import real
from support.harness import text_of
from support.real import QUESTION

pytestmark = pytest.mark.engines


def test_the_oldest_supported_llama_server_keeps_the_whole_context_and_says_what_it_lacks(lab):
    hostler = lab.hostler(models={"m": real.chat_variant(real.OLDER, context=512, kv_bits=8, preload=True)})
    assert hostler.ready()[0]["parallel"] == 1
    assert hostler.chat(messages=[{"role": "user", "content": "word " * 400}], max_tokens=1).status_code == 200
    hostler.logs("without --kv-unified, it takes one request at a time")
    assert "one request at a time" in lab.command("doctor", env=real.older_llama_server()).stdout


def test_what_an_older_llama_server_refuses_is_a_400_that_costs_no_worker(lab):
    hostler = lab.hostler(models={"m": real.chat_variant(real.OLDER, context=256)})
    assert {hostler.chat(n=2).json()["error"]["code"] for _ in range(4)} == {"unsupported"}
    assert ([worker["state"] for worker in hostler.workers()], hostler.metric("worker_starts_total")) == (["ready"], 1)


def test_the_current_llama_server_lacks_nothing():
    real.need("llama-server")
    build = Build.on_path({"PATH": shutil.which("llama-server").rpartition("/")[0]})
    assert (build.takes("--no-such-flag"), build.losses(), build.tunes_itself) == (False, [], True)


def test_doctor_reads_a_real_builds_version_whatever_is_in_the_users_own_config(tmp_path):
    engine = ENGINES[real.need("llama-server")]
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("[not closed")
    description, _ = engine.examine({"PATH": os.environ["PATH"], "XDG_CONFIG_HOME": str(tmp_path)}, None)
    assert re.match(r"\d+\.\d+\.\d+|b\d+|commit \w+$", description), description
    _, advice = engine.examine(real.older_llama_server(), None)
    assert "it refuses `n` above 1" in advice
    assert "read a saved conversation again" in advice


def test_a_llama_server_that_has_dropped_some_flags_still_serves(lab):
    program = shlex.quote(shutil.which(real.need("llama-server")))
    wrapper = lab.folder / "llama-server"
    wrapper.write_text(f"""#!/bin/sh
        [ "$1" != --help ] || {{ {program} --help | grep -v -e --no-webui -e --slot-save-path; exit; }}
        case "$*" in *--no-webui* | *--slot-save-path*) echo "error: invalid argument"; exit 1;; esac
        exec {program} "$@"
    """)
    wrapper.chmod(0o755)
    variant = real.chat_variant("llama-server", context=256, env={"PATH": f"{lab.folder}:/usr/bin:/bin"})
    hostler = lab.hostler(models={"m": variant})
    assert "Paris" in text_of(hostler.chat(messages=QUESTION, temperature=0, max_tokens=12))
    hostler.http.post("/hostler/unload", json={"model": "m"})
    (notice,) = (line for line in hostler.whole_log().splitlines() if "WARNING" in line)
    assert "without --slot-save-path, conversations are not saved" in notice

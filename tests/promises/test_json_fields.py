"""The released fields of the JSON that routes return and commands print."""

import json
from pathlib import Path

import pytest
import yaml

from support import files
from support.harness import HELLO, TIMED_GAP

RELEASED = yaml.safe_load((Path(__file__).with_name("released") / "fields.yaml").read_text())

TYPES = {"text": (str,), "number": (int, float), "flag": (bool,)}
ANTHROPIC = {"anthropic-version": "2023-06-01"}
QUICK_BENCH = ("--concurrency", 1, "--rounds", 1, "--prompt-tokens", 8, "--output-tokens", 3)


def differences(released, value, place=""):
    """Yields each released field that a JSON value lacks, or has with another type. Further fields are allowed.

    A released list has one item, and some item of the value's list must match it.
    """
    if isinstance(released, dict):
        for name, inner in released.items():
            if isinstance(value, dict) and name in value:
                yield from differences(inner, value[name], f"{place}.{name}")
            else:
                yield f"{place}.{name} is missing"
    elif isinstance(released, list):
        if isinstance(value, list) and value:
            of_each_item = [list(differences(released[0], item, f"{place}[]")) for item in value]
            yield from min(of_each_item, key=len)
        else:
            yield f"{place} is not a list with items"
    elif released != "any" and type(value) not in TYPES[released]:
        yield f"{place} is {value!r}, which is no {released}"


def collect_documents(lab):
    """Every JSON document of a Hostler that has a command, a model file, a damaged file and an attached server."""
    model_file = files.gguf(lab.folder / "file-Q8_0.gguf")
    (lab.folder / "found").mkdir()
    (lab.folder / "found/damaged.gguf").write_bytes(b"GGUF")
    # The file's engine is never started, but it must be found.
    engine = lab.folder / "llama-server"
    engine.write_text("#!/bin/sh\n")
    engine.chmod(0o755)
    lab.env["PATH"] = f"{lab.folder}:{lab.env['PATH']}"

    command = lab.scripted(gap=TIMED_GAP).variant(format="gguf", context=512, memory="1MiB", aliases=["other"])
    hostler = lab.hostler(
        discover=[str(lab.folder / "found")],
        models={"m": command, "file": {"source": str(model_file), "aliases": ["same"]}},
        servers={"box": lab.scripted(models=["far"]).run().url},
    )

    def get(path, headers=None):
        return hostler.http.get(path, headers=headers).raise_for_status().json()

    def post(path, model="m", **body):
        return hostler.http.post(path, json={"model": model, **body}).raise_for_status().json()

    def printed(*words):
        return json.loads(lab.command(*words, "--json", "--config", hostler.config).stdout)

    return {
        "POST /hostler/load": post("/hostler/load"),
        "POST /v1/chat/completions": post("/v1/chat/completions", messages=HELLO),
        "POST /v1/completions": post("/v1/completions", prompt="Hello"),
        "POST /v1/embeddings": post("/v1/embeddings", input="Hello"),
        "POST /v1/rerank": post("/v1/rerank", query="Hello", documents=["Hi"]),
        "POST /v1/responses": post("/v1/responses", input="Hello"),
        "POST /v1/messages": post("/v1/messages", messages=HELLO, max_tokens=9),
        "POST /v1/messages/count_tokens": post("/v1/messages/count_tokens", messages=HELLO),
        "POST /api/chat": post("/api/chat", messages=HELLO, stream=False),
        "POST /api/generate": post("/api/generate", prompt="Hello", stream=False),
        "POST /api/embed": post("/api/embed", input="Hello"),
        "POST /api/embeddings": post("/api/embeddings", prompt="Hello"),
        "POST /api/show": post("/api/show", model="file"),
        "GET /api/tags": get("/api/tags"),
        "GET /api/ps": get("/api/ps"),
        "GET /api/version": get("/api/version"),
        "GET /v1/models": get("/v1/models"),
        "GET /v1/models/NAME": get("/v1/models/other"),
        "GET /v1/models, from Anthropic's clients": get("/v1/models", ANTHROPIC),
        "GET /v1/models/NAME, from Anthropic's clients": get("/v1/models/other", ANTHROPIC),
        "GET /health": get("/health"),
        "GET /hostler/status": get("/hostler/status"),
        "GET /hostler/requests": get("/hostler/requests"),
        "GET /hostler/logs": get("/hostler/logs?model=m&after=0"),
        "hostler status": printed("status", "--url", hostler.url),
        "POST /hostler/unload": post("/hostler/unload"),
        "hostler models": printed("models"),
        "hostler inspect": printed("inspect", model_file),
        "hostler bench": printed("bench", "m", *QUICK_BENCH),
    }


@pytest.fixture(scope="module")
def documents(shared_lab):
    return collect_documents(shared_lab)


@pytest.mark.parametrize("name", RELEASED)
def test_a_document_has_its_released_fields(documents, name):
    assert list(differences(RELEASED[name], documents[name])) == []


def test_the_comparison_allows_additions_and_nothing_else():
    released = {"workers": [{"pid": "number", "problem": "any"}]}
    assert not list(differences(released, {"workers": [{"pid": 1, "problem": None, "new": 2}], "new": 3}))
    assert list(differences(released, {"workers": [{"pid": 1}]})) == [".workers[].problem is missing"]
    assert list(differences(released, {"workers": [{"pid": "1", "problem": None}]}))
    assert list(differences(released, {"workers": []}))

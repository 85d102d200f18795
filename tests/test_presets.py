"""A model's `request`, `force` and `system`, and presets, as the worker sees them through every API."""

import json

import pytest

from hostler.config import ConfigError, load_settings
from hostler_backends.discovery import discover
from hostler_backends.protocol.preset import Preset, overlay
from support import pairs, stores
from support.harness import HELLO, text_of

CHATS = {
    "/v1/chat/completions": {"messages": HELLO, "top_p": 0.5, "max_tokens": 50},
    "/v1/responses": {"input": HELLO, "top_p": 0.5, "max_output_tokens": 50, "reasoning": {"effort": "high"}},
    "/v1/messages": {"messages": HELLO, "top_p": 0.5, "max_tokens": 50, "thinking": {"type": "adaptive"}},
    "/api/chat": {"messages": HELLO, "options": {"top_p": 0.5, "num_predict": 50}, "think": True},
}
SYSTEM = {"role": "system", "content": "One line, for $5."}
QUICK = {"base": "m", "system": SYSTEM["content"], "force": {"reasoning_effort": "none", "max_completion_tokens": 2}}


def last_body(worker):
    return worker.seen("request")[-1]["body"]


def test_a_preset_shares_its_bases_worker_in_every_api(lab):
    worker = lab.scripted()
    base = worker.variant(request={"temperature": 0.6, "top_p": 0.9})
    hostler = lab.hostler(models={"quicker": {"base": "quick", "request": {"seed": 1}}, "quick": QUICK, "m": base})
    assert hostler.model_names() == ["quicker", "quick", "m"]
    for path, fields in CHATS.items():
        assert hostler.http.post(path, json={"model": "quicker", **fields}).is_success
        body = last_body(worker)
        assert (body["temperature"], body["top_p"], body["seed"], body["messages"]) == (0.6, 0.5, 1, [SYSTEM, *HELLO])
        assert (body["reasoning_effort"], body["max_completion_tokens"]) == ("none", 2)
        assert not body.keys() & {"max_tokens", "chat_template_kwargs"}

    own = [{"role": "developer", "content": "Mine."}, *HELLO]
    assert hostler.chat("quick", messages=own).json()["model"] == "quick"
    assert last_body(worker)["messages"] == own
    assert hostler.http.post("/v1/completions", json={"model": "quick", "prompt": "a", "top_p": None}).is_success
    assert (last_body(worker)["top_p"], "reasoning_effort" in last_body(worker)) == (0.9, False)
    text = {"model": "quick", "prompt": "a", "chat_template_kwargs": {"a": 1}}
    assert hostler.http.post("/v1/completions", json=text).is_success
    assert text_of(hostler.chat("m")) == "one two three"
    assert last_body(worker)["messages"] == HELLO
    assert len(worker.seen("start")) == 1


def test_an_empty_system_prompt_drops_the_bases():
    assert [Preset(system=own).over(Preset(system="Base.")).system for own in (None, "")] == ["Base.", ""]


def test_presets_work_on_either_side_of_a_pairing_and_a_missing_base_says_so(lab):
    worker = lab.scripted()
    host = pairs.start_host(lab, models={"m": worker.variant(), "quick": QUICK})
    guest = lab.hostler(models={"cold": {"base": "m", "force": {"temperature": 0}}})
    assert "`base` was not found" in guest.chat("cold").text
    pairs.pair(host, guest)
    assert guest.model_names() == ["cold", "m", "quick"]
    assert guest.chat("cold", temperature=1).is_success
    assert (last_body(worker)["temperature"], last_body(worker)["messages"]) == (0, HELLO)
    assert guest.chat("quick").is_success
    assert last_body(worker)["messages"] == [SYSTEM, *HELLO]


def test_a_templates_variables_count_one_by_one():
    lower = {"chat_template_kwargs": {"enable_thinking": True, "a": 1, "b": 1}}
    upper = {"reasoning_effort": "none", "chat_template_kwargs": {"b": 2}}
    assert overlay(lower, upper) == {"reasoning_effort": "none", "chat_template_kwargs": {"a": 1, "b": 2}}


def read(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"models:\n  p:\n    base: m\n    {text}\n")
    return load_settings(tmp_path / "config.yaml").models["p"].preset


def test_values_are_read_as_users_type_them(tmp_path):
    text = 'request: {temperature: .6, top_k: 20, min_p: 1e-2, stop: [no, "\\n", 1], x: "1", y: {z: Off}, seed: }'
    wanted = {"temperature": 0.6, "top_k": 20, "min_p": 0.01, "stop": ["no", "\n", "1"], "x": "1", "y": {"z": False}}
    assert read(tmp_path, text).request == wanted


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("request: {temperature: hot}", r":4: models.p.request.temperature: `temperature` is not valid"),
        ("request: {top-p: 0.5}", "Did you mean `top_p`"),
        ("request: {num_ctx: 8192}", "belongs on the model, as `context`"),
        ("force: {stream: false}", "the client's to send"),
        ("force: {max_tokens: 0}", "at least 1"),
        ("force: {x: &a [*a]}", "holds itself"),
        ("context: 8192", "runs on the workers of m"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=problem):
        read(tmp_path, text)


def test_a_model_of_ollamas_brings_its_system_prompt_and_parameters(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    store = tmp_path / ".ollama/models"
    plain = stores.ollama_manifest(store, model={})
    stores.ollama_tag(store, "plain:latest", plain)
    parameters = {"temperature": 0, "stop": ["<x>"], "num_predict": 9, "num_ctx": 512, "top_p": 7}
    layers = []
    for kind, text in [("system", "You are Mario."), ("params", json.dumps(parameters))]:
        (store / f"blobs/sha256-{kind}").write_text(text)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"})
    stores.ollama_tag(store, "mario:latest", {"layers": [*plain["layers"], *layers]})
    found, _ = discover([])
    assert not found["plain"].preset
    assert found["mario"].preset == Preset(
        {"temperature": 0, "stop": ["<x>"], "max_tokens": 9}, system="You are Mario."
    )

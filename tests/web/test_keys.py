"""Named keys: their models, their right to administer, and what is recorded of them."""

import json

import pytest

from hostler.config import ConfigError, load_settings
from support.harness import HELLO, client, wait_until

SECRETS = ("the-plain-key", "the-indexers-key", "the-owners-key", "the-guests-key")
KEYS = [
    SECRETS[0],
    {"name": "indexer", "key": SECRETS[1], "priority": "background", "models": ["Embed-*"]},
    {"name": "owner", "key": SECRETS[2], "admin": True},
    {"name": "guest", "key": SECRETS[3]},
]


@pytest.fixture(scope="module")
def hostler(shared_lab):
    worker = shared_lab.scripted().variant()
    models = {"embed-small": worker, "private": {**worker, "aliases": ["gpt-*"]}}
    return shared_lab.hostler(api_keys=KEYS, models=models)


@pytest.fixture
def as_key(hostler, lab):
    def as_key(name):
        (key,) = (each["key"] for each in KEYS[1:] if each["name"] == name)
        return lab.stack.enter_context(client(base_url=hostler.url, headers={"x-api-key": key}))

    return as_key


def chat(http, model, path="/v1/chat/completions", **fields):
    return http.post(path, json={"model": model, "messages": HELLO, "max_tokens": 9, **fields})


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/api/chat"])
def test_a_key_uses_only_its_models_by_any_name(as_key, path):
    indexer = as_key("indexer")
    assert chat(indexer, "embed-small:latest", path).status_code == 200
    for name in ("private", "PRIVATE:other", "gpt-5"):
        reply = chat(indexer, name, path)
        assert (reply.status_code, "The key indexer may not use" in reply.text) == (403, True)
    for name in ("privat_", "gpt-5"):
        assert "private" not in chat(indexer, name, path).text


def test_the_lists_and_the_feed_have_only_its_models(as_key):
    indexer = as_key("indexer")
    for path in ("/v1/models", "/api/tags"):
        listing = indexer.get(path).text
        assert ("embed-small" in listing, "private" in listing) == (True, False)
    assert indexer.get("/v1/models/private").status_code == 404
    with indexer.stream("GET", "/hostler/feed") as feed:
        offer = next(line for line in feed.iter_lines() if '"offer"' in line)
    assert [each["model"] for each in json.loads(offer.removeprefix("data: "))["variants"]] == ["embed-small"]


def test_the_feed_has_no_request_of_another_key(lab, later):
    worker = lab.scripted()
    hostler = lab.hostler(api_keys=KEYS, models={"m": worker.variant()})
    reply = later(hostler.chat, script={"gate": "go"})
    wait_until(lambda: worker.seen("request"))
    with hostler.http.stream("GET", "/hostler/feed", headers={"authorization": f"Bearer {SECRETS[3]}"}) as feed:
        report = next(feed.iter_lines())
    worker.open("go")
    assert reply.result().is_success
    assert json.loads(report.removeprefix("data: ")).get("requests", {}) == {}


def test_only_an_administrator_decides_how_long_a_model_stays(hostler, as_key):
    chat(as_key("owner"), "private", "/api/chat", keep_alive=-1)
    chat(as_key("guest"), "private")
    as_key("guest").post("/api/generate", json={"model": "private"})
    (expiry,) = (each["expires_at"] for each in hostler.http.get("/api/ps").json()["models"] if "priv" in each["name"])
    assert expiry > "2100"


def test_only_an_administrator_loads_unloads_and_looks_inside(hostler, as_key):
    def statuses(http):
        gets = [http.get(path) for path in ("/hostler/status", "/hostler/logs", "/metrics")]
        posts = [http.post(path, json={"model": "private"}) for path in ("/hostler/load", "/hostler/unload")]
        posts.append(http.post("/api/generate", json={"model": "private", "keep_alive": 0}))
        return {reply.status_code for reply in gets + posts}

    assert [statuses(http) for http in (hostler.http, as_key("owner"), as_key("guest"))] == [{200}, {200}, {403}]
    assert chat(as_key("guest"), "private", "/api/chat", keep_alive=0).status_code == 200
    assert "private" in [worker["model"] for worker in hostler.workers("ready")]


def test_records_and_metrics_have_the_name_and_each_key_sees_only_its_own(hostler, as_key):
    guest = as_key("guest")
    before = hostler.metric("generation_tokens_total", key="guest") or 0
    chat(guest, "private")
    chat(guest, SECRETS[3])
    assert chat(guest, f"gpt-{SECRETS[3]}").is_success
    before += 3
    chat(as_key("indexer"), "embed-small")
    latest = hostler.chat("private")
    assert hostler.metric("generation_tokens_total", key="guest") == before + 3
    last = [(each["key"], each["priority"]) for each in hostler.requests()[-2:]]
    assert last == [("indexer", "background"), ("", "interactive")]
    for query in ({}, {"limit": 99}, {"search": "private"}):
        assert {each["key"] for each in guest.get("/hostler/requests", params=query).json()["requests"]} == {"guest"}
    assert guest.get("/hostler/requests?key=indexer").status_code == 403
    served = hostler.http.get("/metrics").text + json.dumps(hostler.requests(limit=999))
    log = hostler.logs(latest.headers["x-request-id"])
    assert "key=guest" in log
    assert [secret for secret in SECRETS if secret in served + log] == []


def test_refusals_are_counted_and_cannot_flood_the_log_or_the_labels(lab):
    hostler = lab.hostler(api_keys=KEYS, models={"private": lab.scripted().variant()})
    with client(base_url=hostler.url) as http:
        for number in range(30):
            http.get("/v1/models", headers={"x-api-key": f"guess-{number}"})
            http.get("/v1/models", headers={"host": f"host-{number}.example"})
            http.post("/v1/completions", json={"model": "private", "prompt": "x"}, headers={"x-api-key": SECRETS[1]})
    counts = {(s.labels["reason"], s.labels["key"]): s.value for s in hostler.samples() if "refusals" in s.name}
    assert counts == {("invalid_api_key", ""): 30, ("host_not_allowed", ""): 30, ("not_allowed", "indexer"): 30}
    log = hostler.whole_log()
    assert "with the key indexer" in log
    assert (log.count("refused a request from 127.0.0.1"), log.count("request id=")) == (3, 0)


def test_commands_use_the_first_key_that_may_administer(lab):
    hostler = lab.hostler(api_keys=KEYS)
    config = lab.folder / "other.yaml"
    config.write_text(json.dumps({"listen": hostler.url, "api_keys": KEYS[1:]}))
    assert lab.command("status", "--config", config).returncode == 0
    refused = lab.command("status", "--url", hostler.url, env={"HOSTLER_API_KEY": SECRETS[3]})
    assert "give it `admin: true`" in refused.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("api_keys: [{name: a}]", "needs a `name` and a `key`"),
        ("api_keys: [{name: a, key: hunter2, model: x}]", "Did you mean `models`"),
        ("api_keys: [{name: a, key: hunter2, models: }]", "would allow every model"),
        ("api_keys: [{name: a, key: hunter2, priority: low}]", "not a choice"),
        ("api_keys: [{name: a, key: hunter2}, hunter2]", "same key as an earlier entry"),
        ("api_keys: [{name: hunter2, key: hunter2}]", "also a name"),
        ("api_keys: [{name: a, key:hunter2}]", "needs a colon and a space"),
        ("api_keys: [{name: 'machine:a', key: hunter2}]", "plainer name"),
        ("history: 30", "like 30d"),
        ("history: never", "forever, or 0"),
    ],
)
def test_a_mistake_is_named_without_the_key(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words) as error:
        load_settings(tmp_path / "c.yaml")
    assert "hunter2" not in str(error.value)

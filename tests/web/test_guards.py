"""Keys, hosts and origins."""

import re

import pytest

from support import files
from support.harness import client, free_port, wait_until

KEY = {"authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def hostler(shared_lab):
    return shared_lab.hostler(api_keys=["sesame"], allowed_hosts=["*.lan"], allowed_origins=["https://chat.example"])


@pytest.fixture(scope="module")
def http(hostler):
    with client(base_url=hostler.url) as http:
        yield http


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/hostler/status", "/v1/chat/completions", "/other"])
def test_a_key_is_needed(http, path):
    for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}, {"x-api-key": ""}):
        assert http.get(path, headers=headers).json()["error"]["code"] == "invalid_api_key"
    for headers in (KEY, {"x-api-key": "sesame"}):
        assert http.get(path, headers=headers).status_code != 401


def test_health_needs_no_key(http):
    assert http.get("/health").status_code == http.get("/").status_code == 200


def test_the_command_reads_its_key_from_the_environment(shared_lab, hostler):
    assert "HOSTLER_API_KEY" in shared_lab.command("status", "--url", hostler.url).stderr
    assert shared_lab.command("status", "--url", hostler.url, env={"HOSTLER_API_KEY": "sesame"}).returncode == 0


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:7420", "192.0.2.1", "host.docker.internal:7420", "Box.lan"])
def test_allowed_hosts(http, host):
    assert http.get("/health", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("host", "other.example"),
        ("host", "localhost.example"),
        ("origin", "http://localhost.example"),
        ("origin", "null"),
    ],
)
def test_a_foreign_host_or_origin_is_told_the_setting(http, header, value):
    reply = http.get("/health", headers={header: value})
    assert reply.status_code == 403
    assert f"`allowed_{header}s`" in reply.text
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("origin", ["http://localhost:3000", "tauri://localhost", "app://x", "https://chat.example"])
def test_allowed_origins_get_cors(http, origin):
    asked = http.options(
        "/v1/chat/completions", headers={"origin": origin, "access-control-request-headers": "authorization"}
    )
    assert (asked.status_code, asked.headers["access-control-allow-headers"]) == (200, "authorization")
    assert http.get("/v1/models", headers={"origin": origin, **KEY}).headers["access-control-allow-origin"] == origin


def test_listening_beyond_loopback_needs_keys_or_consent(lab):
    config = lab.folder / "config.yaml"
    config.write_text("listen: 0.0.0.0:7420")
    assert re.search("config.yaml:1: listen: .*open_to_network", lab.command("check", "--config", config).stderr)
    for consent in ("open_to_network: true", "api_keys: k"):
        config.write_text(f"listen: 0.0.0.0:7420\n{consent}")
        assert lab.command("check", "--config", config).returncode == 0


def test_keys_reach_no_worker_server_log_status_or_metric(lab):
    worker = lab.scripted()
    server = lab.scripted(key="its-own", models=["far"]).run()
    servers = {"box": {"url": server.url, "api_key": "${SERVER_KEY}"}}
    env = {"MY_KEY": "sesame", "SERVER_KEY": "its-own"}
    hostler = lab.hostler(api_keys=["sesame"], models={"m": worker.variant()}, servers=servers, env=env)
    hostler.http.headers["x-api-key"] = "sesame"
    assert [hostler.chat(name).status_code for name in ("m", "far")] == [200, 200]
    shown = hostler.http.get("/metrics").text + str(hostler.status()) + hostler.whole_log()
    assert not re.search("sesame|its-own", shown + (worker.folder / "events.jsonl").read_text())
    assert "sesame" not in (server.folder / "events.jsonl").read_text()


@pytest.mark.parametrize(
    "text", ["servers: {s: {url: x, api_key:sk-sesame}}", "api_keys: *sk-sesame", "api_keys=sk-sesame: 1"]
)
def test_a_mistyped_key_is_not_quoted(lab, text):
    (lab.folder / "config.yaml").write_text(text)
    said = lab.command("check", "--config", "config.yaml").stderr
    assert "api_key" in said
    assert "sesame" not in said


def test_a_key_in_a_workers_last_output_is_not_quoted(lab):
    hostler = lab.hostler(api_keys=["sesame"], models={"m": lab.scripted(fail_at_start="bad --key=sesame").variant()})
    assert "bad --key=[key]" in hostler.chat().text
    assert "sesame" not in hostler.whole_log()


def test_no_route_loads_a_path(lab):
    hostler = lab.hostler()
    file = str(files.gguf(lab.folder / "model.gguf"))
    assert hostler.chat(file).status_code == 404
    assert hostler.http.post("/hostler/load", json={"model": file}).status_code == 404


def test_a_hostler_attached_to_itself_says_so(lab):
    address = f"127.0.0.1:{free_port()}"
    hostler = lab.hostler(listen=address, servers={"me": f"http://{address}"}, models={"m": {"server": "me"}})
    wait_until(lambda: "is this same Hostler" in hostler.chat().json()["error"]["message"])


def test_a_request_does_not_circle_in_a_ring(lab):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    ring = [
        lab.hostler(listen=own, servers={"next": f"http://{other}"}, models={"m": {"server": "next"}})
        for own, other in zip(addresses, [*addresses[1:], addresses[0]], strict=True)
    ]
    wait_until(lambda: all(hostler.metric("machine_up", machine="next") for hostler in ring))
    # None of them offers the next one's model, since a request is forwarded only once.
    reply = ring[0].chat()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_unavailable")
    assert [hostler.metric("requests_total") for hostler in ring] == [1, None, None]


def test_no_input_to_embed_rerank_or_complete_names_a_url_to_fetch(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker)
    entry = {"content": [{"type": "image_url", "image_url": {"url": f"{worker.url}/a.png"}}]}
    for path, field in (("embeddings", "input"), ("rerank", "documents"), ("completions", "prompt")):
        reply = hostler.http.post(f"/v1/{path}", json={"model": "m", "query": "a", field: ["a", entry]})
        assert (reply.json()["error"]["param"], "fetches nothing" in reply.text) == (field, True)

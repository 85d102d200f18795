"""Keys, hosts and origins."""

import re

import pytest

from support.harness import client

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

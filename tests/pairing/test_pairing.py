"""`hostler pair` and `hostler join`, between two Hostlers on loopback that have a home each."""

import json
import stat

import httpx
import msgspec
import psutil
import pytest

from hostler.pairing.invitations import Token
from hostler.pairing.store import PairingError
from support import pairs
from support.harness import HELLO, client, text_of, wait_until

WHOLE = "one two three"


def file_of(hostler):
    return hostler.lab.home / ".local/state/hostler/pairing/pairings.json"


def ports_of(hostler):
    connections = psutil.Process(hostler.process.pid).net_connections()
    return {each.laddr.port for each in connections if each.status in ("LISTEN", "NONE")}


def refusal(guest, *token):
    result = pairs.command(guest, "join", *token)
    assert result.returncode == 1, result.stdout
    return result.stderr


def test_from_pairing_through_restarts_to_revoking(lab):
    worker = lab.scripted()
    models = {"m": worker.variant(format="gguf"), "far-only": worker.variant()}
    host = pairs.start_host(lab, models=models, api_keys=["the-hosts-own-key"])
    guest = lab.hostler(models={"M": lab.scripted().variant(format="mlx")})
    assert len(ports_of(host)) == 1

    assert "Served here now: M, far-only." in pairs.pair(host, guest).stdout
    assert (len(ports_of(host)), len(ports_of(guest))) == (2, 1)
    machines = {name: guest.chat(name).headers["x-hostler-machine"] for name in ("M:gguf", "M:box", "M:mlx", "M:local")}
    assert machines == {"M:gguf": "box", "M:box": "box", "M:mlx": "local", "M:local": "local"}
    assert guest.metric("machine_requests_total", machine="box") == 2
    for each in (host, guest):
        assert stat.S_IMODE(file_of(each).stat().st_mode) == 0o600
        assert json.loads(file_of(each).read_text())["version"] == 1
    key = json.loads(file_of(guest).read_text())["hosts"][0]["key"]
    assert key not in file_of(host).read_text() + json.dumps(guest.status())
    assert "its models are served here  up" in pairs.command(guest, "pair", "--list").stdout
    assert "box      paired" in pairs.command(guest, "status").stdout

    first_runs = [host, guest]
    host = pairs.restart(host)
    guest = pairs.restart(guest)
    assert key not in "".join(each.whole_log() for each in first_runs)
    assert text_of(guest.chat("far-only")) == WHOLE

    (name,) = host.status()["pairing"]["guests"]
    assert pairs.command(host, "pair", "--revoke", name).returncode == 0
    wait_until(lambda: len(ports_of(host)) == 1 and pairs.problem_of(guest))
    assert guest.chat("far-only").json()["error"]["code"] == "model_unavailable"
    assert guest.metric("machine_up", machine="box") == 0
    assert pairs.command(guest, "pair", "--revoke", "box").returncode == 0
    wait_until(lambda: guest.model_names() == ["M"])
    assert "No machine is paired" in pairs.command(guest, "pair", "--revoke", "box").stderr


@pytest.fixture(scope="module")
def paired(shared_lab):
    host = pairs.start_host(shared_lab, models={"m": shared_lab.scripted().variant()})
    guest = shared_lab.hostler()
    token = pairs.token_of(host)
    # A terminal or a chat may break the line.
    assert pairs.command(guest, "join", token[:40], f"{token[40:80]}\n{token[80:]}", "--name", "Box").returncode == 0
    return host, guest, token


def changed(token, **fields):
    return str(msgspec.structs.replace(Token.parse(token), **fields))


def test_a_wrong_old_or_reused_token_is_refused_with_its_reason(paired):
    host, guest, used = paired
    fresh = pairs.token_of(host)
    assert "used already" in refusal(guest, used)
    assert "not one that the other machine has printed" in refusal(guest, changed(fresh, secret="guess"))
    assert "another certificate" in refusal(guest, changed(fresh, fingerprint=bytes(32)))
    assert "this machine's own" in refusal(host, fresh)
    for name in ("gguf", "Q8_0"):
        assert "can't be the machine's name" in refusal(guest, fresh, "--name", name)

    stored = json.loads(file_of(host).read_text())
    stored["invitations"][-1]["expires_at"] = 1
    stored["invitations"].append({"secret_hash": "marker", "expires_at": 1})
    file_of(host).write_text(json.dumps(stored))
    wait_until(lambda: "marker" in host.status()["pairing"]["invitations"])
    assert "has expired" in refusal(guest, fresh)
    assert text_of(guest.chat()) == WHOLE


def test_any_slip_in_a_token_is_noticed():
    token = str(Token("box", ["10.0.0.2"], 7421, bytes(32), "secret", 1))
    for position in range(len(token) - 1):
        for slip in (token[:position], token[:position] + "A" + token[position:]):
            with pytest.raises(PairingError, match="token"):
                Token.parse(slip)


def test_a_paired_machine_can_use_models_and_nothing_else(paired):
    host, guest, _ = paired
    (stored,) = json.loads(file_of(guest).read_text())["hosts"]
    url = f"https://127.0.0.1:{stored['port']}"
    chat = {"model": "m", "messages": HELLO}
    with client(base_url=url, headers={"authorization": f"Bearer {stored['key']}"}) as http:
        assert text_of(http.post("/v1/chat/completions", json=chat)) == WHOLE
        for path in ("/hostler/status", "/hostler/logs", "/hostler/requests", "/metrics", "/ui"):
            assert http.get(path).status_code == 403
        for path in ("/hostler/unload", "/hostler/load", "/api/generate"):
            assert http.post(path, json={"model": "m", "keep_alive": 0}).status_code == 403
    with client(base_url=url) as stranger:
        assert stranger.post("/v1/chat/completions", json=chat).status_code == 401
        assert stranger.get("/hostler/feed").status_code == 401
        with pytest.raises(httpx.TransportError):
            stranger.get(url.replace("https", "http"))
    assert host.workers("ready")


def test_pairing_again_replaces_the_old_key_and_a_new_certificate_is_refused(lab):
    host = pairs.start_host(lab, models={"m": lab.scripted().variant()})
    guest = lab.hostler()
    pairs.pair(host, guest)
    pairs.pair(host, guest)
    assert len(host.status()["pairing"]["guests"]) == 1
    wait_until(lambda: guest.chat().status_code == 200)

    file_of(host).with_name("certificate.pem").unlink()
    token = pairs.token_of(host)
    pairs.restart(host)
    wait_until(lambda: "another certificate" in (pairs.problem_of(guest) or ""))
    assert "another certificate" in guest.chat().json()["error"]["message"]
    assert "`hostler pair --revoke box` first" in refusal(guest, token, "--name", "box")
    pairs.command(guest, "pair", "--revoke", "box")
    assert pairs.command(guest, "join", token, "--name", "box").returncode == 0
    wait_until(lambda: guest.chat().status_code == 200)


def test_a_machine_that_is_away_from_the_start_is_named(lab):
    host = pairs.start_host(lab, models={"m": lab.scripted().variant()})
    guest = lab.hostler()
    pairs.pair(host, guest)
    assert "box answers at 127.0.0.1" in lab.command("doctor", "--config", str(guest.config)).stdout
    host.process.terminate()
    host.process.wait(20)
    guest = pairs.restart(guest)
    assert "It may be on the machine box, which doesn't answer" in guest.chat().json()["error"]["message"]
    assert "box doesn't answer" in lab.command("doctor", "--config", str(guest.config)).stdout


def test_the_config_can_prefer_a_paired_machine_and_keep_its_replies_there(lab):
    breaking = lab.scripted(break_after=1, break_by="close")
    host = pairs.start_host(lab, models={"m": breaking.variant(format="gguf")})
    local = lab.scripted().variant(format="gguf", continues=True)
    guest = lab.hostler(models={"m": {**local, "prefer": ["remote", "local"]}})
    pairs.pair(host, guest)
    reply = guest.chat(stream=True)
    assert (reply.headers["x-hostler-machine"], text_of(reply)) == ("box", WHOLE)

    guest.reconfigure(models={"m": {**local, "prefer": ["remote", "local"], "resume": "same_variant"}})
    reply = guest.chat(stream=True)
    assert reply.headers["x-hostler-machine"] == "box"
    assert "can't be resumed" in reply.text

    guest.reconfigure(models={"m": {**local, "prefer": ["local"]}})
    assert guest.chat().headers["x-hostler-machine"] == "local"


@pytest.mark.parametrize(("content", "words"), [("{", "is damaged"), ('{"version": 2, "hosts": 1}', "newer Hostler")])
def test_a_file_that_cannot_be_read_is_left_alone_and_stops_nothing_else(lab, content, words):
    file = lab.home / ".local/state/hostler/pairing/pairings.json"
    file.parent.mkdir(parents=True)
    file.write_text(content)
    hostler = lab.serving(lab.scripted())
    assert text_of(hostler.chat()) == WHOLE
    assert words in hostler.status()["pairing"]["problem"]
    assert words in pairs.command(hostler, "pair").stderr
    assert file.read_text() == content


def test_a_port_that_is_taken_is_named_and_leaves_no_token(lab):
    other = lab.scripted().run()
    host = pairs.start_host(lab, pair_listen=f"127.0.0.1:{other.port}")
    assert "`pair_listen`" in pairs.command(host, "pair").stderr
    assert json.loads(file_of(host).read_text())["invitations"] == []

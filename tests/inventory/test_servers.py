"""Attached servers."""

import json

import trustme

from support.harness import stop, text_of, wait_until

OFTEN = {"refresh": "20ms"}


def test_a_url_works_with_or_without_v1_and_with_its_own_key(lab):
    plain = lab.scripted(models=["a"], key="s3cret").run()
    odd = lab.scripted(models=["org/b:8b"], prefix="/api").run()
    servers = {
        "bare": {"url": plain.url, "api_key": "${KEY}"},
        "v1": {"url": f"{plain.url}/v1/", "api_key": "s3cret"},
        "odd": f"{odd.url}/api",
    }
    hostler = lab.hostler(servers=servers, env={"KEY": "s3cret"})
    assert hostler.model_names() == ["a", "org/b:8b"]
    assert [hostler.chat("a").headers["x-hostler-worker"] for _ in range(4)].count("a@bare") == 2
    assert text_of(hostler.chat("org/b:8b")) == "one two three"
    assert hostler.http.get("/v1/models/org/b:8b").json()["id"] == "org/b:8b"

    plain.follow(models=["a"], key="changed")
    refused = hostler.chat("a")
    assert "api_key" in refused.text
    served = refused.text + str(hostler.status()) + hostler.http.get("/metrics").text
    assert "s3cret" not in served + hostler.whole_log()


def test_https_is_verified(lab):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(lab.folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.folder / "server.pem")
    servers = {"box": lab.scripted(tls=str(lab.folder / "server.pem")).run().url.replace("http", "https")}
    trusting = lab.hostler(servers=servers, env={"SSL_CERT_FILE": str(lab.folder / "authority.pem")})
    assert [text_of(trusting.chat(stream=stream)) for stream in (True, False)] == ["one two three"] * 2
    wary = lab.hostler(servers=servers)
    assert wary.model_names() == []
    assert "certificate" in wary.status()["servers"][0]["problem"]


def test_a_server_joins_leaves_and_changes_its_list_and_is_never_made_to_load(lab):
    server = lab.scripted(models=["a"])
    hostler = lab.hostler(
        servers={"box": {"url": server.url, **OFTEN}}, models={"mine": {"server": "box", "model": "b"}}
    )
    assert "The server box can't be reached" in hostler.chat("mine").json()["error"]["message"]
    server.run()
    wait_until(lambda: hostler.model_names() == ["mine", "a"])
    assert "doesn't list 'b'" in hostler.chat("mine").json()["error"]["message"]
    server.follow(models=["b"])
    wait_until(lambda: hostler.model_names() == ["mine", "b"])
    assert server.seen("request") == server.seen("probe") == []
    assert {event["path"] for event in server.seen("get")} == {"/v1/models"}

    assert hostler.chat("mine").json()["model"] == "mine"
    assert server.seen("request")[0]["body"]["model"] == "b"
    stop(server.process)
    wait_until(lambda: hostler.model_names() == ["mine"])
    assert hostler.chat("b").status_code == 503
    assert hostler.metric("worker_up") == 0


def test_a_name_that_a_server_has_just_added_is_found_at_once(lab):
    server = lab.scripted().run()
    hostler = lab.hostler(servers={"box": {"url": server.url, "refresh": "1h"}})
    with hostler.stream(script={"gate": "never", "gate_after": 1}):
        server.follow(models=["m", "new:latest"])
        assert hostler.chat("new").status_code == 200


def test_a_server_that_lists_a_model_and_does_not_have_it_leaves_the_rotation(lab):
    hostler = lab.hostler(servers={"box": lab.scripted(status=404).run().url})
    assert [hostler.chat().status_code for _ in range(3)] == [502] * 3
    assert hostler.workers("failing")


def test_a_server_gets_no_bonus_for_being_up_and_takes_the_overflow(lab, later):
    local = lab.scripted()
    server = lab.scripted().run()
    variants = [local.variant(parallel=1), {"server": "box"}]
    hostler = lab.hostler(servers={"box": server.url}, models={"m": {"variants": variants}})
    held = later(hostler.chat, script={"gate": "go"})
    wait_until(lambda: local.seen("request"))
    assert hostler.chat().headers["x-hostler-worker"] == "m@box"
    local.open("go")
    assert held.result().headers["x-hostler-worker"] == "m-other-0"


def test_a_second_hostler_is_attached_with_its_formats(lab):
    worker = lab.scripted()
    model = {"prefer": ["mlx"], "variants": [worker.variant(format="gguf"), worker.variant(format="mlx")]}
    inner = lab.hostler(api_keys=["inner-key"], models={"m": model})
    outer = lab.hostler(servers={"mac": {"url": inner.url, "api_key": "inner-key"}})
    assert outer.model_names() == ["m"]
    assert inner.workers() == []
    for name, kind in (("m", "mlx"), ("m:gguf", "gguf"), ("m:mlx", "mlx")):
        reply = outer.chat(name, stream=True)
        assert (text_of(reply), reply.headers["x-hostler-format"]) == ("one two three", kind)
    assert [inner.metric("requests_total", format=kind) for kind in ("mlx", "gguf")] == [2, 1]
    assert outer.metric("generation_tokens_total") == 9


def test_a_limit_that_a_server_has_no_room_for_is_lifted(lab):
    server = lab.scripted().run()
    hostler = lab.hostler(servers={"box": server.url})
    refusal = {"status": 400, "body": {"error": {"message": "'max_tokens' is too large: 32000."}}, "once": "x"}
    assert hostler.chat(max_tokens=32000, script=refusal).status_code == 200
    assert [request["body"].get("max_tokens") for request in server.seen("request")] == [32000, None]


def test_cached_tokens_are_taken_from_an_older_llama_servers_timings(lab):
    last = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 7}}
    server = lab.scripted(raw=[f"data: {json.dumps({**last, 'timings': {'cache_n': 5, 'prompt_n': 2}})}\n\n"]).run()
    usage = lab.hostler(servers={"box": server.url}).chat().json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 5}


def test_a_refused_embedding_keeps_its_error_whatever_else_the_request_holds(lab):
    hostler = lab.hostler(servers={"box": lab.scripted().run().url})
    body = {"model": "m", "input": "x", "max_tokens": 2000, "script": {"status": 400}}
    assert hostler.http.post("/v1/embeddings", json=body).status_code == 400

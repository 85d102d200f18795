"""The budget at work, with real processes."""

from support.harness import alive, text_of, wait_until


def loaded(hostler):
    return sorted(worker["model"] for worker in hostler.workers())


def three_of_which_two_fit(lab, worker, **config):
    return lab.hostler(memory="2GiB", models={name: worker.variant(memory="1GiB") for name in "abc"}, **config)


def test_the_least_recently_used_model_leaves_and_only_generation_counts_as_use(lab):
    worker = lab.scripted()
    hostler = three_of_which_two_fit(lab, worker, defaults={"probe_interval": "10ms"})
    for name in "bab":
        hostler.chat(name)
    probes = len(worker.seen("get"))
    wait_until(lambda: len(worker.seen("get")) > probes + 4)
    assert hostler.http.get("/v1/models/a").status_code == 200
    assert hostler.chat("c").status_code == 200
    assert loaded(hostler) == ["b", "c"]
    assert not alive(worker.seen("start")[1]["pid"])
    assert hostler.status()["memory"] == {"budget_bytes": 2 * 2**30, "reserved_bytes": 2 * 2**30}


def test_a_busy_model_is_drained_after_swap_after_and_loses_nothing(lab, later):
    worker = lab.scripted()
    models = {name: worker.variant(memory="2GiB") for name in "ab"}
    hostler = lab.hostler(memory="3GiB", swap_after="100ms", models=models)
    running = later(hostler.chat, "a", script={"gate": "go"})
    wait_until(hostler.in_flight)
    waiting = later(hostler.chat, "b")
    wait_until(lambda: hostler.workers("draining"))
    behind = later(hostler.chat, "a")
    wait_until(lambda: hostler.status()["queued"] == 2)
    assert loaded(hostler) == ["a"]
    worker.open("go")
    assert {text_of(reply.result()) for reply in (running, waiting, behind)} == {"one two three"}
    assert [request["body"]["model"] for request in worker.seen("request")] == ["a", "b", "a"]


def test_load_and_unload_go_through_the_scheduler(lab, later):
    worker = lab.scripted()
    hostler = three_of_which_two_fit(lab, worker)
    for name in "bab":
        assert hostler.http.post("/hostler/load", json={"model": name}).json()["worker"]["state"] == "ready"
    assert lab.command("load", "c", "--url", hostler.url).stdout == "c-other-0 is ready.\n"
    assert loaded(hostler) == ["b", "c"]
    running = later(hostler.chat, "c", script={"gate": "go"})
    wait_until(hostler.in_flight)
    unloading = later(lab.command, "unload", "c", "--url", hostler.url)
    wait_until(lambda: hostler.workers("draining"))
    worker.open("go")
    assert (text_of(running.result()), unloading.result().stdout) == ("one two three", "Unloaded c-other-0.\n")
    assert loaded(hostler) == ["b"]
    assert hostler.http.post("/hostler/load", json={"model": "/etc/passwd"}).status_code == 404
    assert hostler.http.post("/hostler/unload", json={}).status_code == 400


def test_what_cannot_fit_is_refused_at_once_or_served_by_another_variant(lab):
    worker = lab.scripted()
    huge = worker.variant(memory="9GiB", format="gguf")
    models = {
        "kept": worker.variant(memory="2GiB", pinned=True, preload=True),
        "shut-out": worker.variant(memory="2GiB"),
        "m": {"variants": [huge, worker.variant(memory="1GiB")]},
    }
    hostler = lab.hostler(memory="3GiB", models=models)
    assert "needs 9.0 GiB, and the memory budget is 3.0 GiB" in hostler.chat("m:gguf").text
    assert "pinned models hold 2.0 GiB of 3.0 GiB" in hostler.chat("shut-out").text
    assert hostler.chat().headers["x-hostler-format"] == "other"

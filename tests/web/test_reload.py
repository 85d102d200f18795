"""Changing the config of a running Hostler."""

import signal

import pytest

from support.harness import alive, client, config_text, text_of, wait_until

pytestmark = pytest.mark.slow

HOLD = {"gate": "go", "gate_after": 1}


def in_place(file, text):
    file.write_text(text)


def by_rename(file, text):
    file.with_suffix(".new").write_text(text)
    file.with_suffix(".new").replace(file)


def after_moving_it_away(file, text):
    file.rename(file.with_suffix(".bak"))
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def through_a_new_symlink(file, text):
    file.with_suffix(".real").write_text(text)
    file.with_suffix(".link").symlink_to(file.with_suffix(".real"))
    file.with_suffix(".link").replace(file)


def test_every_way_of_saving_is_noticed(lab):
    variant = lab.scripted().variant()
    hostler = lab.hostler()
    for number, save in enumerate((in_place, by_rename, after_moving_it_away, through_a_new_symlink, in_place)):
        save(hostler.config, config_text(models={f"m{number}": variant}))
        wait_until(lambda number=number: hostler.model_names() == [f"m{number}"])


@pytest.mark.parametrize(
    ("text", "said"), [("modles: {}", "Did you mean `models`"), ("", "is empty"), (None, "missing")]
)
def test_a_bad_file_is_reported_and_the_old_config_stays(lab, text, said):
    config = {"api_keys": ["sesame"], "models": {"m": lab.scripted().variant()}}
    hostler = lab.hostler(**config)
    hostler.config.unlink() if text is None else hostler.config.write_text(text)
    assert said in wait_until(lambda: hostler.status()["config_problem"])
    hostler.logs(said)
    assert hostler.chat().status_code == 200
    assert hostler.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
    hostler.reconfigure(**config)
    assert hostler.status()["config_problem"] is None


def test_unchanged_workers_stay_changed_ones_drain_and_no_request_is_lost(lab, later):
    same = lab.scripted()
    changing = lab.scripted()
    hostler = lab.hostler(models={"same": same.variant(), "m": changing.variant(parallel=1)})
    hostler.chat("same")
    running = later(hostler.chat, stream=True, script=HOLD)
    wait_until(hostler.in_flight)
    queued = later(hostler.chat)
    wait_until(lambda: hostler.status()["queued"])
    hostler.reconfigure(models={"same": same.variant(idle_unload="1h"), "m": changing.variant(env={"NEW": "1"})})
    assert text_of(queued.result()) == "one two three"
    old, new = changing.seen("start")
    assert (alive(old["pid"]), new["env"]["NEW"]) == (True, "1")
    changing.open("go")
    assert text_of(running.result()) == "one two three"
    wait_until(lambda: not alive(old["pid"]))
    assert (hostler.chat("same").status_code, len(same.seen("start"))) == (200, 1)


def test_a_waiting_request_outlasts_any_number_of_reloads(lab, later):
    worker = lab.scripted(status=503)
    hostler = lab.serving(worker)
    waiting = later(hostler.chat)
    for number in range(4):
        wait_until(lambda: hostler.status()["queued"])
        hostler.reconfigure(models={"m": worker.variant(env={"N": str(number)})})
    worker.follow()
    assert text_of(waiting.result()) == "one two three"


def test_a_reply_is_resumed_on_its_variant_as_reconfigured(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker, continues=True)
    with hostler.stream(script={**HOLD, "break_after": 1, "once": "x"}) as reply:
        hostler.reconfigure(models={"m": worker.variant(continues=True, env={"NEW": "1"})})
        worker.open("go")
        reply.read()
    assert text_of(reply) == "one two three"


def test_replicas_preload_and_the_budget_take_effect(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker, memory="1GiB")
    for replicas, memory, running in ((3, "8GiB", 3), (2, "8GiB", 2), (2, "1GiB", 1)):
        hostler.reconfigure(memory=memory, models={"m": worker.variant(memory="1GiB", preload=True, replicas=replicas)})
        wait_until(lambda running=running: [each["state"] for each in hostler.workers()] == ["ready"] * running)
    assert len(worker.seen("start")) == 3


def test_servers_and_keys_change(lab):
    first = lab.scripted(models=["a"]).run()
    second = lab.scripted(models=["b"]).run()
    hostler = lab.hostler(servers={"box": first.url})
    hostler.reconfigure(servers={"box": second.url}, api_keys=["sesame"])
    assert hostler.chat("b").status_code == 401
    with client(base_url=hostler.url, headers={"x-api-key": "sesame"}) as hostler.http:
        assert (hostler.model_names(), hostler.chat("b").status_code) == (["b"], 200)


def test_a_new_address_waits_for_a_restart(lab):
    hostler = lab.hostler()
    hostler.reconfigure(listen="127.0.0.1:1")
    hostler.logs("listen: takes effect only after a restart")


def test_sighup_without_a_file_change_is_harmless(lab):
    hostler = lab.serving(lab.scripted(), preload=True)
    before = hostler.ready()
    hostler.process.send_signal(signal.SIGHUP)
    hostler.logs("the config was reloaded")
    assert hostler.workers() == before

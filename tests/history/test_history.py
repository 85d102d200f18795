"""The history: what it keeps and never keeps, its bounds, and the files and disks that it must outlast."""

import json
import resource
import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from hostler.history import Query, Store
from hostler.history import store as module
from support.harness import stop, wait_until
from support.records import record

PROMPT = [{"role": "user", "content": "my diagnosis is private"}]


def file_of(lab):
    return lab.home / ".local/state/hostler/history.db"


def all_pages(store, **query):
    records, before = store.page(Query(**query))
    while before:
        earlier, before = store.page(Query(**query, before=before))
        records = earlier + records
    return [each["id"] for each in records]


def test_it_outlasts_a_restart_and_answers_who_used_what(lab):
    config = {"api_keys": ["sesame", {"name": "ana", "key": "anas-key"}], "models": {"m": lab.scripted().variant()}}
    first = lab.hostler(**config)
    first.chat("nothing")
    first.http.headers.update({"authorization": "Bearer anas-key", "user-agent": "editor/1.2 (Linux)"})
    first.chat("M:latest")
    shown = first.requests()
    stop(first.process)
    second = lab.hostler(**config)
    assert second.requests(key="ana") == shown
    assert wait_until(second.requests)[-1:] == shown
    assert [shown[0][name] for name in ("client", "asked_name", "model")] == ["editor/1.2", "M:latest", "m"]
    assert file_of(lab).stat().st_mode & 0o777 == 0o600

    summary = json.loads(lab.command("history", "--by", "key", "--json").stdout)
    groups = {each["name"]: (each["errors"], each["output_tokens"], each["models"]) for each in summary["groups"]}
    assert groups == {"": (1, 0, []), "ana": (0, 3, ["m"])}
    printed = lab.command("history", "--since", "1h").stdout
    assert all(words in printed for words in ("ana", "load ", "The caches held 2 of 7 prompt tokens"))
    assert "no requests from that time" in lab.command("history", "--since", "1ms").stdout


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ({"status": 503, "body": {"error": "the GPU fell off"}}, "failed with a 503: the GPU fell off"),
        ({"status": 400, "body": {"error": "cannot parse diagnosis is private"}}, "cannot parse […]"),
        ({"status": 422, "body": {"detail": [{"input": PROMPT}]}}, "[…]"),
        ({"status": 500, "body": {"error": "bad token diagnosis"}}, "bad token […]"),
        ({"status": 500, "body": {"error": "cannot parse at 3: a secret"}}, "cannot parse at 3[…]"),
        ({"status": 400, "body": {"error": {"message": "no DIAGNOSIS", "code": "my diagnosis"}}}, "no […]"),
        ({"raw": ["a secret"]}, "not an OpenAI reply: […]"),
    ],
)
def test_it_has_the_clients_error_up_to_where_that_quotes_the_prompt(lab, script, kept):
    hostler = lab.serving(lab.scripted())
    hostler.chat(messages=PROMPT, script={"words": ["a", " secret", " answer"]})
    assert hostler.chat(messages=PROMPT, script=script).is_error
    assert hostler.requests(limit=1)[0]["error_message"].endswith(kept)
    stop(hostler.process)
    assert [word for word in (b"diagnosis", b"secret") if word in file_of(lab).read_bytes()] == []


def test_it_has_no_value_that_was_refused(lab):
    hostler = lab.serving(lab.scripted())
    body = {"model": "m", "max_tokens": 9, "messages": [{"role": "diagnosis", "content": "Hi"}]}
    assert "diagnosis" in hostler.http.post("/v1/messages", json=body).text
    assert hostler.requests()[-1]["error_message"].endswith("value […]")


def test_two_hostlers_share_it(lab, later):
    server = lab.scripted(quiet=True).run()
    hostlers = [lab.hostler(servers={"box": server.url}) for _ in range(2)]

    def work(hostler):
        for _ in range(40):
            hostler.chat()
            hostler.requests(limit=1)

    for each in [later(work, hostler) for hostler in hostlers]:
        each.result()
    assert len({each["id"] for each in hostlers[0].requests(limit=999)}) == 80


def test_with_0_nothing_is_written_and_a_reload_turns_it_on(lab):
    models = {"m": lab.scripted().variant()}
    hostler = lab.hostler(history=0, models=models)
    hostler.chat()
    assert (len(hostler.requests(model="m")), file_of(lab).exists()) == (1, False)
    hostler.reconfigure(history="1d", models=models)
    hostler.chat()
    assert (len(hostler.requests(model="m")), file_of(lab).exists()) == (1, True)


def test_a_damaged_file_is_set_aside_and_a_deleted_one_is_made_again(lab):
    file = file_of(lab)
    file.parent.mkdir(parents=True)
    file.write_bytes(b"not a database" * 999)
    assert "delete it to begin anew" in lab.command("history").stderr
    hostler = lab.serving(lab.scripted())
    hostler.chat()
    assert len(hostler.requests(model="m")) == 1
    assert file.with_suffix(".db.damaged").read_bytes() == b"not a database" * 999
    file.unlink()
    hostler.chat()
    assert (len(hostler.requests(model="m")), file.exists()) == (1, True)


def test_a_newer_version_is_left_alone(lab):
    file = file_of(lab)
    file.parent.mkdir(parents=True)
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 2")
    before = file.read_bytes()
    hostler = lab.serving(lab.scripted())
    assert hostler.chat().is_success
    assert "has version 2" in hostler.http.get("/hostler/requests?limit=9").json()["history_problem"]
    assert (len(hostler.requests()), file.read_bytes()) == (1, before)
    assert "Upgrade it" in lab.command("history").stderr


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="only Linux can limit another process's files")
def test_a_full_disk_costs_only_the_rows_of_that_time(lab):
    hostler = lab.hostler(servers={"box": lab.scripted().run().url})
    hostler.chat()
    assert len(hostler.requests(limit=9)) == 1
    process = psutil.Process(hostler.process.pid)
    process.rlimit(resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
    assert hostler.chat().is_success
    wait_until(lambda: hostler.metric("history_rows_dropped_total") == 1)
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert hostler.chat().is_success
    assert (len(hostler.requests(limit=9)), len(hostler.requests())) == (2, 3)


def test_the_oldest_rows_go_for_their_age_and_for_the_size():
    store = Store(None)
    store.add([record(number, time=time.time() - 3000 + number) for number in range(3000)])
    while store.trim(max_age=2000.5, max_bytes=2**30):
        pass
    assert all_pages(store, equal={})[-2:] == ["r2998", "r2999"]
    assert 1990 <= len(all_pages(store, equal={})) <= 2000
    while store.trim(max_age=2000.5, max_bytes=300_000):
        pass
    kept = all_pages(store, equal={})
    assert (kept[-1], 100 < len(kept) < 1000) == ("r2999", True)


def test_pages_find_each_match_once_even_beyond_the_rows_that_one_looks_at(monkeypatch):
    monkeypatch.setattr(module, "_ROWS_PER_SEARCH", 7)
    store = Store(None)
    store.add(
        [
            record(n, time=n, model=f"m{n % 10}", key="100%" if n % 25 == 0 else "", asked_name="caf\udce9")
            for n in range(100)
        ]
    )
    assert all_pages(store, equal={"model": "m3"}, limit=3, since=50) == ["r53", "r63", "r73", "r83", "r93"]
    assert all_pages(store, equal={"model": "m5", "key": "100%"}) == ["r25", "r75"]
    assert all_pages(store, equal={}, text="0% ", limit=1) == ["r0", "r25", "r50", "r75"]


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "before=-1", "before=" + "9" * 30, "since=lately"])
def test_a_bad_filter_is_named(shared_hostler, query):
    assert shared_hostler.http.get(f"/hostler/requests?{query}").json()["error"]["param"] == query.partition("=")[0]


@pytest.fixture(scope="module")
def shared_hostler(shared_lab):
    return shared_lab.hostler()

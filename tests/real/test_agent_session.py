"""How many prompt tokens an agent has read again, with default settings. These are counts, and not timings."""

import os
import re
import signal
import time

import pytest
from playwright.sync_api import expect

from support import agent_session, real
from support.agent_session import CONTEXT, FAMILIES, TOOLS, prompt_of, prose, start, tokens_read, tool_turn, users_turn
from support.browser import new_page
from support.harness import wait_until

pytestmark = pytest.mark.engines

ENGINES = ["llama-server", "mlx-lm"]
HYBRID = FAMILIES["hybrid"]
BATCH = 512  # llama-server's checkpoint may be this many tokens before the last user message.


class Agent:
    """A client of one miniature."""

    def __init__(self, lab, family, engine, context=CONTEXT, args=(), **settings):
        if family != FAMILIES["full attention"]:
            real.need_current_slot_files(engine)
        args = [*real.ON_ONE_THREAD[engine], *args]
        variant = real.miniature_variant(family, engine, context=context, args=args, **settings)
        self._start = lambda: lab.hostler(models={"m": variant})
        self.hostler = self._start()

    def ask(self, messages, tools=TOOLS):
        """Returns the prompt tokens that were read."""
        reply = self.hostler.chat(messages=messages, tools=tools, max_tokens=4, temperature=0)
        assert reply.status_code == 200, reply.text
        return tokens_read(reply.json()["usage"])

    def record(self):
        return self.hostler.http.get("/hostler/requests").json()["requests"][-1]

    def swap(self):
        self.hostler.http.post("/hostler/unload", json={"model": "m"})

    def crash(self):
        # Nothing is written if an earlier pause has already saved most of it, so the wait has an end.
        written = self.hostler.metric("cache_written_bytes_total")
        deadline = time.monotonic() + 10
        wait_until(lambda: self.hostler.metric("cache_written_bytes_total") > written or time.monotonic() > deadline)
        os.kill(self.hostler.workers()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: self.hostler.metric("worker_failures_total"))

    def restart(self):
        self.hostler.process.terminate()
        self.hostler.process.wait(20)
        self.hostler = self._start()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family", FAMILIES.values())
def test_a_session_reads_at_most_15_percent_more_than_the_fewest_tokens(lab, family, engine):
    agent = Agent(lab, family, engine)
    counts = agent_session.play(agent.ask, agent.swap, agent.crash)
    assert agent_session.ratio(counts) <= 1.15, counts
    assert agent.hostler.metric("reread_prompt_tokens_total", reason="template") > 2000


@pytest.mark.parametrize("engine", ENGINES)
def test_later_user_turns_and_a_session_after_a_restart_begin_at_their_forks(lab, engine):
    agent = Agent(lab, HYBRID, engine)
    system = prose("system", 1200)
    history = start(system, "main")
    agent.ask(history)
    for turn in range(2):
        fork = len(prompt_of(history, TOOLS))
        for step in range(3):
            history += tool_turn(f"{turn}-{step}", size=200)
            agent.ask(history)
        history += users_turn(prose(turn, 50))
        assert agent.ask(history) < len(prompt_of(history, TOOLS)) - fork + BATCH + 32
    agent.restart()
    assert agent.ask(start(system, "another")) < BATCH + 32
    assert agent.record()["cache_source"] == "disk"


@pytest.mark.parametrize("engine", ENGINES)
def test_agents_that_together_outgrow_the_context_take_turns_through_the_disk(lab, engine):
    agent = Agent(lab, HYBRID, engine, context=1536)
    histories = [start(prose(name, 700), name) for name in ("first", "second")]
    assert all(agent.ask(history, tools=None) > 700 for history in histories)
    for number in range(2):
        for history in histories:
            history += tool_turn(number, size=20)
            assert agent.ask(history, tools=None) < 150
            assert (agent.record()["cache_source"], agent.record()["cache_miss"]) == ("disk", None)


def test_mlx_has_checkpoints_where_it_can_not_batch(lab):
    agent = Agent(lab, HYBRID, "mlx-lm", kv_bits=8, args=["--kv-group-size", 32])
    history = start(prose("system", 400), "main")
    agent.ask(history, tools=None)
    assert agent.ask(history + users_turn(), tools=None) < 80
    assert agent.ask(start(prose("system", 400), "another"), tools=None) < 130


@pytest.mark.parametrize("engine", ENGINES)
def test_a_chat_outlasts_tiny_requests_and_a_prompt_that_is_too_long(lab, engine):
    agent = Agent(lab, FAMILIES["full attention"], engine, context=1024)
    history = start(prose("system", 280), "main")
    first = agent.ask(history, tools=None)
    for number in range(12):
        agent.ask([{"role": "user", "content": f"{number}?"}], tools=None)
    assert agent.hostler.chat(messages=start(prose("long", 1100), "long")).status_code == 400
    agent.ask(history + users_turn(), tools=None)
    assert (agent.record()["cache_source"], agent.record()["cache_miss"]) == ("memory", None)
    assert agent.record()["cached_tokens"] > first - 8

    history[0] = {"role": "system", "content": "Another."}
    agent.ask(history + users_turn(), tools=None)
    assert agent.record()["cache_miss"] == "system_changed"
    assert "cache_miss=system_changed" in agent.hostler.logs("cache_miss")


def test_a_build_whose_files_have_no_checkpoints_is_named_as_the_reason(lab):
    variant = real.miniature_variant(HYBRID, "llama-server", env=real.older_llama_server("llama-server-9222"))
    hostler = lab.hostler(models={"m": variant})
    history = start(prose("system", 400), "main")
    hostler.chat(messages=history, max_tokens=4)
    hostler.http.post("/hostler/unload", json={"model": "m"})
    hostler.chat(messages=history + users_turn(), max_tokens=4)
    assert hostler.metric("reread_prompt_tokens_total", reason="engine_too_old") > 400


def test_the_page_says_why_a_prompt_was_read_again(lab):
    agent = Agent(lab, FAMILIES["full attention"], "llama-server", context=1024)
    for first in ("Hello. ", "Changed. "):
        agent.ask([{"role": "user", "content": first * 20}, *users_turn()], tools=None)
    with new_page() as page:
        page.goto(f"{agent.hostler.url}/ui#/history")
        lines = [re.compile(r"\d+ read again: the client changed message 1"), "first turn"]
        expect(page.locator("#requests details")).to_contain_text(lines)
        page.get_by_role("link", name="Now").click()
        expect(page.locator("#reread")).to_contain_text(re.compile(r"\d+ because the client changed a message"))

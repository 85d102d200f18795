"""The reason that a request is given for what it read again."""

import asyncio

import pytest

from hostler.caches import CacheReport, Conversations, Miss, PromptFingerprint
from hostler.caches.prompt_cache import SlotUse
from hostler.caches.store import VERSION, Entry
from hostler_backends.engines.cache_layout import CacheLayout, Rewind
from hostler_backends.protocol.request import Kind, Request
from hostler_backends.protocol.usage import usage_of
from support.prompts import chat, turn

LAYOUT = CacheLayout(slots=4, can_save=True)
TOOLS = [{"type": "function", "function": {"name": "f"}}]
HELD = turn("a", 2).size


def report(seen, messages, cached=0, layout=LAYOUT, tools=(), model="m", **use):
    """Reports on a chat whose every message has 100 tokens."""
    request = Request(kind=Kind.CHAT, messages=messages, tools=tools)
    use = SlotUse(usage=usage_of(100 * len(messages), cached, generated=1), **use)
    return asyncio.run(seen.report(model, request, PromptFingerprint.of(request), use, layout))


@pytest.fixture
def seen():
    """It has seen two turns of the conversation `a`, and one of `b`."""
    seen = Conversations()
    for messages in (chat("a", 1), chat("a", 2), chat("b", 1)):
        report(seen, messages)
    return seen


def edited(messages, index):
    return [{**message, "content": "Other."} if at == index else message for at, message in enumerate(messages)]


def test_a_new_conversation_is_a_first_turn_though_it_shares_a_message(seen):
    assert report(seen, chat("c", 1), cached=100) == CacheReport("memory", Miss.FIRST_TURN)
    assert report(seen, edited(chat("a", 1), 0)) == CacheReport(None, Miss.FIRST_TURN)
    assert report(seen, chat("a", 3), model="other") == CacheReport(None, Miss.FIRST_TURN)


def test_a_turn_that_reuses_all_but_a_few_tokens_is_no_miss(seen):
    assert report(seen, chat("a", 3), cached=390, held_bytes=HELD) == CacheReport("memory")


@pytest.mark.parametrize(
    ("messages", "tools", "miss", "number"),
    [
        (chat("a", 3), TOOLS, Miss.TOOLS_CHANGED, None),
        (edited(chat("a", 3), 0), (), Miss.SYSTEM_CHANGED, 1),
        (edited(chat("a", 3), 1), (), Miss.MESSAGE_CHANGED, 2),
        (edited(chat("a", 3), 2), (), Miss.MESSAGE_CHANGED, 3),
        (edited(chat("a", 2), 3), (), Miss.MESSAGE_CHANGED, 4),
        ([chat("a", 3)[0], *chat("a", 3)[3:]], (), Miss.MESSAGE_CHANGED, 2),
    ],
)
def test_what_the_client_changed_is_named(seen, messages, tools, miss, number):
    assert report(seen, messages, cached=100, tools=tools) == CacheReport("memory", miss, number, reread_tokens=300)


def test_an_unchanged_history_was_rewritten_if_the_worker_held_it_and_otherwise_evicted(seen):
    assert report(seen, chat("a", 3), cached=200, held_bytes=HELD) == CacheReport("memory", Miss.TEMPLATE, None, 200)
    assert report(seen, chat("a", 4), held_bytes=HELD) == CacheReport(None, Miss.EVICTED, None, 600)


def test_an_old_engine_is_blamed_for_what_it_could_not_save_even_after_a_restart(seen):
    assert report(seen, chat("a", 3), layout=CacheLayout(4, can_save=False)).miss is Miss.ENGINE_TOO_OLD
    old = CacheLayout(4, can_save=True, rewind=Rewind.TO_LAST_USER_MESSAGE, saves_checkpoints=False)
    entry = Entry(VERSION, "name", turn("a", 2), prompt_tokens=400, tokens=410)
    after_restart = report(Conversations(), chat("a", 3), layout=old, held_bytes=HELD, restored=entry)
    assert after_restart == CacheReport(None, Miss.ENGINE_TOO_OLD, None, 400)

"""Which slot a request gets, and what is saved, restored and erased around it, on an engine that only takes notes."""

from types import SimpleNamespace

import pytest

from hostler.caches import PromptCache, SavedCaches, SlotSaver, Store
from hostler.errors import bad_request
from hostler.upstream.exchange import Upstream
from hostler_backends.engines.engine import CacheLayout
from support.prompts import fingerprint_of, serve, turn


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    """Its `start` gives a new worker's cache, and `asked` lists what workers were asked to do with their slots."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    saved = SavedCaches()
    saved.set_limit(2**20)
    asked = []

    async def ask(path, body):
        asked.append(path.removeprefix("/slots/").replace("?action=", " "))
        return {"n_saved": 1}

    def start(slots=3, pool_tokens=None):
        upstream = Upstream("w", SimpleNamespace(ask=ask), adapter=None)
        layout = CacheLayout(slots, can_save=True, pool_tokens=pool_tokens)
        adapter = SimpleNamespace(saved_bytes=lambda tokens: tokens)
        return PromptCache(SlotSaver(saved, adapter, layout, upstream, tmp_path, "key"))

    yield SimpleNamespace(start=start, asked=asked, saved=saved)
    await saved.settle()


def unrelated(name):
    return fingerprint_of([{"role": "user", "content": f"{name} " * 200}])


async def test_a_shared_system_prompt_is_no_match():
    cache = PromptCache()
    await serve(cache, turn("a"))
    assert cache.match(turn("a", 2)) == turn("a").size
    assert cache.match(turn("b")) == 0
    assert cache.shared_bytes(turn("b")) > 3000


async def test_conversations_keep_their_slots_until_all_are_taken_and_then_the_oldest_goes(engine):
    assert await serve(engine.start(), turn("a"), turn("b"), turn("c"), turn("a", 2), turn("d")) == [0, 1, 2, 0, 1]


async def test_a_slot_that_is_mostly_the_prompts_start_goes_before_an_older_one(engine):
    assert await serve(engine.start(slots=2), unrelated("x"), turn("a"), turn("b")) == [0, 1, 1]


async def test_two_requests_never_share_a_slot_and_one_too_many_gets_none(engine):
    cache = engine.start(slots=2)
    async with cache.use(turn("a")) as first, cache.use(turn("a")) as second, cache.use(turn("a")) as third:
        assert [first.number, second.number, third.number] == [0, 1, None]


async def test_a_refused_request_leaves_the_slots_conversation(engine):
    cache = engine.start(slots=1)
    await serve(cache, turn("a"))
    await refuse(cache, unrelated("x"))
    assert cache.match(turn("a", 2)) > 0


async def refuse(cache, prompt, answered=False, may_save=True):
    async def fail():
        async with cache.use(prompt, may_save) as use:
            use.answered = answered
            raise bad_request("no")

    with pytest.raises(Exception, match="no"):
        await fail()


async def test_a_refused_request_holds_none_of_the_pool(engine):
    cache = engine.start(slots=4, pool_tokens=350)
    await refuse(cache, fingerprint_of([{"role": "user", "content": "long " * 2000}]))
    await serve(cache, unrelated("a"))
    await refuse(cache, fingerprint_of([{"role": "user", "content": "longer " * 100}]))
    await serve(cache, unrelated("b"), unrelated("c"))
    assert engine.asked == []


async def test_after_a_restore_and_a_refusal_the_slot_holds_what_was_restored(engine):
    earlier = engine.start()
    await serve(earlier, turn("a"))
    await earlier.save_all()
    cache = engine.start(slots=1)
    await serve(cache, unrelated("x"))
    await refuse(cache, turn("a", 2))
    assert cache.shared_bytes(unrelated("x")) == 0
    assert cache.match(turn("a", 2)) == turn("a").size


async def test_the_next_worker_restores_what_was_saved_except_what_asked_not_to_be(engine):
    cache = engine.start()
    await serve(cache, unrelated("a"), unrelated("b"))
    await serve(cache, unrelated("c"), may_save=False)
    await cache.save_all()
    await cache.save_all()
    assert engine.asked == ["1 save", "0 save"]
    await serve(engine.start(), unrelated("c"), unrelated("a"))
    assert engine.asked[2:] == ["1 restore"]


async def test_a_failure_inside_a_reply_leaves_the_new_conversation_in_the_slot(engine):
    cache = engine.start(slots=1)
    await serve(cache, unrelated("a"))
    await refuse(cache, turn("b"), answered=True, may_save=False)
    await cache.save_all()
    assert (cache.shared_bytes(unrelated("a")), engine.asked) == (0, [])
    assert cache.match(turn("b", 2)) > 0


async def test_a_request_that_takes_no_known_slot_is_not_saved_as_another_conversation(engine):
    cache = engine.start(slots=1)
    await serve(cache, unrelated("a"))
    async with cache.use(None, may_save=False):
        assert engine.asked == ["0 save"]
    await cache.save_all()
    assert engine.asked == ["0 save"]


async def test_a_long_reply_does_not_make_the_next_prompt_seem_long(engine):
    cache = engine.start(slots=4, pool_tokens=4000)
    async with cache.use(fingerprint_of([{"role": "user", "content": "Write a long story."}])) as use:
        use.tokens = 2000
        use.reply_tokens = 1990
    await serve(cache, unrelated("a"))
    assert engine.asked == []


async def test_a_long_system_prompt_is_copied_from_an_idle_slot(engine):
    await serve(engine.start(), turn("a"), turn("b"))
    assert engine.asked == ["0 save", "1 restore"]


async def test_the_oldest_are_saved_and_erased_until_the_prompt_fits_in_the_pool(engine):
    await serve(engine.start(slots=4, pool_tokens=350), *map(unrelated, "abcd"))
    assert engine.asked == ["0 save", "0 erase"]


async def test_the_notes_are_read_again_only_after_a_change(engine, monkeypatch):
    readings = []
    read = Store.entries
    monkeypatch.setattr(Store, "entries", lambda store, key: readings.append(key) or read(store, key))
    cache = engine.start()
    await serve(cache, *map(unrelated, "abcde"))
    assert len(readings) == 1
    await cache.save_all()
    assert len(await engine.saved.related("key", unrelated("e"))) == 1

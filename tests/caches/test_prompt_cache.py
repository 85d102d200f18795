"""Which slot a request gets, and what is saved, restored and erased around it, on an engine that only takes notes."""

import asyncio

import pytest

from hostler.caches import PromptCache, Store, mover
from hostler.errors import bad_request
from hostler_backends.engines.cache_layout import Rewind
from hostler_backends.protocol.usage import usage_of
from support.prompts import ANY_REQUEST, chat, fingerprint_of, serve, turn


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
    async with (
        cache.use(turn("a"), ANY_REQUEST) as first,
        cache.use(turn("a"), ANY_REQUEST) as second,
        cache.use(turn("a"), ANY_REQUEST) as third,
    ):
        assert [first.number, second.number, third.number] == [0, 1, None]


async def test_a_refused_request_leaves_the_slots_conversation(engine):
    cache = engine.start(slots=1)
    await serve(cache, turn("a"))
    await refuse(cache, unrelated("x"))
    assert cache.match(turn("a", 2)) > 0


async def refuse(cache, prompt, answered=False, may_save=True):
    async def fail():
        async with cache.use(prompt, ANY_REQUEST, may_save) as use:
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
    assert engine.asked == ["0 save", "1 save"]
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
    await serve(cache, unrelated("a"), tokens=200)
    async with cache.use(None, ANY_REQUEST, may_save=False):
        assert engine.asked == ["0 save", "0 erase"]
    await cache.save_all()
    assert engine.asked == ["0 save", "0 erase"]


async def test_a_long_reply_does_not_make_the_next_prompt_seem_long(engine):
    cache = engine.start(slots=4, pool_tokens=4000)
    async with cache.use(fingerprint_of([{"role": "user", "content": "Write a long story."}]), ANY_REQUEST) as use:
        use.usage = usage_of(prompt=10, cached=0, generated=1990)
    await serve(cache, unrelated("a"))
    assert engine.asked == []


async def test_a_long_system_prompt_is_copied_from_an_idle_slot(engine):
    await serve(engine.start(), turn("a"), turn("b"))
    assert engine.asked == ["0 save", "1 restore"]


async def test_the_oldest_are_saved_and_erased_until_the_prompt_fits_in_the_pool(engine):
    await serve(engine.start(slots=4, pool_tokens=750), *map(unrelated, "abcd"), tokens=200)
    assert engine.asked == ["0 save", "0 erase"]


async def test_the_notes_are_read_once(engine, monkeypatch):
    readings = []
    read = Store.entries
    monkeypatch.setattr(Store, "entries", lambda store, key: readings.append(key) or read(store, key))
    cache = engine.start()
    await serve(cache, *map(unrelated, "abcde"))
    assert len(readings) == 1
    await cache.save_all()
    assert len(await engine.saved.related("key", unrelated("e"))) == 1
    assert len(readings) == 1


async def test_a_long_conversation_outlasts_short_ones_but_not_for_ever(engine):
    cache = engine.start()
    await serve(cache, turn("a"), tokens=1000)
    numbers = await serve(cache, *map(unrelated, range(40)))
    assert 15 < numbers.index(0) < 25


async def test_a_conversation_is_saved_before_it_is_overwritten(engine):
    await serve(engine.start(slots=1), turn("a", 2), unrelated("x"), turn("a", 3))
    assert engine.asked == ["0 save", "0 restore"]


async def test_a_prompt_that_is_too_long_costs_no_conversation_its_place(engine):
    cache = engine.start(slots=3, pool_tokens=1000)
    await serve(cache, turn("a", 2), unrelated("b"), tokens=300)
    engine.counted_tokens = 1000
    # By its bytes alone it would seem to fit, once the others had gone.
    await refuse(cache, fingerprint_of([{"role": "user", "content": "x" * 5000}]))
    assert engine.asked == []
    assert cache.match(turn("a", 3)) == turn("a", 2).size


async def test_a_growing_reply_has_others_saved_before_the_engine_drops_them(engine):
    cache = engine.start(slots=2, pool_tokens=1600)
    await serve(cache, turn("a", 2), tokens=1000)
    async with cache.use(unrelated("x"), ANY_REQUEST) as use:
        steps = 0
        while not engine.asked:
            steps += 1
            await cache.grow(use)
    assert (steps * use.reply_room, engine.asked) == (500, ["0 save", "0 erase"])


async def test_a_new_session_starts_from_the_opening_which_later_turns_do_not_replace(engine):
    cache = engine.start(rewind=Rewind.TO_LAST_USER_MESSAGE)
    await serve(cache, turn("a"), turn("a", 2), turn("a", 3))
    await cache.save_all()
    await serve(cache, turn("a", 4))
    await cache.save_all()
    await engine.saved.settle()
    assert [entry.fingerprint for entry in Store().entries("key")] == [turn("a"), turn("a", 4)]
    async with engine.start(rewind=Rewind.TO_LAST_USER_MESSAGE).use(turn("b"), ANY_REQUEST) as use:
        assert use.restored.fingerprint == turn("a")


async def test_a_file_without_checkpoints_is_restored_only_to_be_extended(engine):
    layout = {"rewind": Rewind.TO_LAST_USER_MESSAGE, "saves_checkpoints": False}
    earlier = engine.start(**layout)
    await serve(earlier, turn("a"))
    await earlier.save_all()
    await serve(engine.start(**layout), turn("b"), turn("a", 2))
    assert engine.asked == ["0 save", "1 restore"]


async def test_a_cache_that_is_gone_makes_way_for_the_next_best(engine):
    earlier = engine.start()
    await serve(earlier, turn("a"))
    await earlier.save_all()
    await serve(earlier, turn("a", 2))
    await earlier.save_all()
    await engine.saved.settle()
    Store().remove([Store().entries("key")[-1].name])
    async with engine.start().use(turn("a", 3), ANY_REQUEST) as use:
        assert use.restored.fingerprint == turn("a")


async def test_past_the_allowance_only_a_conversation_that_has_returned_is_saved(engine):
    engine.saved.count_write(2**40, is_precaution=True)
    dated = [fingerprint_of([{"role": "system", "content": f"It is {hour}."}, *chat("b", 3)[1:]]) for hour in range(5)]
    await serve(engine.start(slots=1), unrelated("x"), *dated, turn("a"), turn("a", 2), unrelated("y"), tokens=500)
    assert engine.asked == ["0 save"]
    assert await engine.saved.related("key", turn("a"))


@pytest.mark.parametrize("abandoned", [[turn("b", 2)], [turn("b", 2), turn("b", 3)]])
async def test_requests_abandoned_before_an_answer_do_not_get_a_private_chat_saved(engine, abandoned):
    cache = engine.start(slots=1)
    await serve(cache, unrelated("secret"), may_save=False)
    for prompt in abandoned:
        async with cache.use(prompt, ANY_REQUEST):
            pass
    await cache.save_all()
    assert engine.asked == []


async def test_a_conversation_is_still_saved_if_its_next_turn_is_abandoned(engine):
    cache = engine.start(slots=1)
    await serve(cache, turn("a"))
    async with cache.use(turn("a", 2), ANY_REQUEST):
        pass
    await cache.save_all()
    assert engine.asked == ["0 save"]


@pytest.mark.parametrize(("may_save", "saves"), [(True, 2), (False, 1)])
async def test_a_conversation_whose_file_has_gone_is_saved_again_unless_it_has_become_private(engine, may_save, saves):
    cache = engine.start()
    await serve(cache, turn("a", 2))
    await cache.save_all()
    await engine.saved.settle()
    Store().remove([entry.name for entry in Store().entries("key")])
    if not may_save:
        await serve(cache, turn("a", 3), may_save=False)
    await cache.save_all()
    assert engine.asked == ["0 save"] * saves


async def test_an_early_turn_in_a_slot_does_not_hide_a_later_one_on_the_disk(engine):
    earlier = engine.start()
    await serve(earlier, turn("a", 8))
    await earlier.save_all()
    cache = engine.start()
    await serve(cache, turn("a"))
    async with cache.use(turn("a", 9), ANY_REQUEST) as use:
        assert use.held_bytes == turn("a", 8).size


async def test_a_prompt_that_only_seems_too_long_has_the_slots_conversation_saved(engine):
    cache = engine.start(slots=1, pool_tokens=1000)
    await serve(cache, turn("a"), turn("a", 2), tokens=900)
    images = [{"type": "image_url", "image_url": {"url": f"data:{number}"}} for number in range(9)]
    await serve(cache, fingerprint_of([{"role": "user", "content": images}]))
    assert engine.asked == ["0 save"]


async def test_overwritten_first_turns_do_not_push_a_conversation_off_the_disk(engine):
    engine.saved.set_limit(2000)
    await serve(engine.start(slots=1), turn("a", 2), *map(unrelated, range(10)), tokens=500)
    await engine.saved.settle()
    assert len(Store().files()) == 4
    assert await engine.saved.related("key", turn("a"))


def test_the_allowance_is_16_gib_an_hour_and_a_quarter_hours_savings(engine, monkeypatch):
    clock = [0]
    monkeypatch.setattr("hostler.caches.saved.time", type("Time", (), {"monotonic": lambda: clock[0]}))
    for clock[0] in range(3600):
        if engine.saved.allows_precaution:
            engine.saved.count_write(2**28, is_precaution=True)
    assert engine.saved.written_bytes == 20 * 2**30


@pytest.mark.parametrize(("seconds_per_token", "asked"), [(1e-3, ["0 save"]), (1e-9, [])])
async def test_an_idle_conversation_is_saved_if_its_prefill_outweighs_the_write(
    engine, monkeypatch, seconds_per_token, asked
):
    monkeypatch.setattr(mover, "_LEAST_IDLE_SECONDS", 0)
    monkeypatch.setattr("hostler.caches.prompt_cache._IDLE_POLL_SECONDS", 0)
    engine.speed.prefill = seconds_per_token
    cache = engine.start()
    saving = asyncio.create_task(cache.save_when_idle())
    await serve(cache, turn("a", 2), tokens=1000)
    async with cache.use(fingerprint_of(chat("b", 1)[1:]), ANY_REQUEST, may_save=False):
        for _ in range(20):
            await asyncio.sleep(0)
        assert not cache._lock.locked(), "a save began beside a request"
    async with asyncio.timeout(10):
        while cache._has_changed.is_set():
            await asyncio.sleep(0)
    saving.cancel()
    assert engine.asked == asked

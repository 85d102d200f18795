"""What a fingerprint tells of two prompts."""

from hypothesis import given
from hypothesis import strategies as st

from hostler.caches import PromptFingerprint
from hostler_backends.engines.cache_layout import Rewind
from hostler_backends.protocol.request import Kind, Request
from support.prompts import chat, fingerprint_of, turn


def of_text(prompt):
    return PromptFingerprint.of(Request(kind=Kind.COMPLETION, prompt=prompt))


@given(st.text("ab", max_size=3000), st.text("cd", min_size=1, max_size=600))
def test_a_shared_start_is_found_to_within_a_block(common, rest):
    shared = of_text(common + rest).shared_bytes(of_text(common + "x" + rest))
    assert len(common) - 256 <= shared <= len(common) + 1


def test_a_later_turn_continues_its_own_conversation_only():
    assert turn("a", 3).continues(turn("a"))
    assert not turn("a").continues(turn("a", 3))
    assert not turn("b", 3).continues(turn("a"))
    assert not turn("a").continues(PromptFingerprint())


def test_a_shared_preamble_does_not_make_two_tasks_one_conversation():
    first, second = (fingerprint_of([*chat("preamble", 1), {"role": "user", "content": task}]) for task in "ab")
    assert not second.continues(first)


def test_an_edited_last_message_and_a_longer_text_continue():
    edited = [*chat("a", 2)[:-1], {"role": "user", "content": "edited"}]
    assert fingerprint_of(edited).continues(turn("a", 2))
    assert of_text("a" * 1000 + "b").continues(of_text("a" * 1000))


def with_image(data):
    parts = [
        {"type": "text", "text": "Look."},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    ]
    return fingerprint_of([{"role": "user", "content": parts}])


def test_an_image_counts_as_an_image_and_is_told_from_another():
    large = with_image("A" * 2**20)
    assert large.size == with_image("A").size < 4000
    assert large.continues(with_image("A" * 2**20))
    assert not large.continues(with_image("A" * 2**20 + "B"))


def test_a_cache_control_mark_is_no_change():
    plain, marked = (
        [{"type": "text", "text": "Hi", **extra}] for extra in ({}, {"cache_control": {"type": "ephemeral"}})
    )
    assert fingerprint_of([{"role": "user", "content": plain}]) == fingerprint_of([{"role": "user", "content": marked}])


def test_without_rewinding_a_prompt_is_reused_only_up_to_a_checkpoint():
    held = turn("a", 3)
    edited = fingerprint_of([*chat("a", 3)[:-1], {"role": "user", "content": "edited"}])
    levels = list(Rewind)
    assert [turn("a", 4).reusable_bytes(held, rewind) for rewind in levels] == [held.size] * 5
    assert [edited.reusable_bytes(held, rewind) for rewind in levels] == [0, 0, *[held.last_user_start] * 3]
    assert [turn("b").reusable_bytes(held, rewind) for rewind in levels] == [0, 0, 0, *[held.first_user_start] * 2]


def test_other_tools_share_nothing_because_they_come_first():
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert fingerprint_of(chat("a", 1), tools=tools).shared_bytes(turn("a")) == 0

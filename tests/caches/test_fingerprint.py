"""What a fingerprint tells of two prompts."""

from hypothesis import given
from hypothesis import strategies as st

from hostler.caches import PromptFingerprint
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


def test_other_tools_share_nothing_because_they_come_first():
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert fingerprint_of(chat("a", 1), tools=tools).shared_bytes(turn("a")) == 0

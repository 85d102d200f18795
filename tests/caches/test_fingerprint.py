"""What a fingerprint tells of two prompts."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from hostler.caches import PromptFingerprint
from hostler_backends.protocol.request import Kind, Request
from support.prompts import chat, fingerprint_of, turn


def of_text(prompt):
    return PromptFingerprint.of(Request(kind=Kind.COMPLETION, prompt=prompt))


def continues(later, earlier):
    return bool(later.continuing([SimpleNamespace(fingerprint=earlier)]))


@given(st.text("ab", max_size=3000), st.text("cd", min_size=1, max_size=600))
def test_a_shared_start_is_found_to_within_a_block(common, rest):
    shared = of_text(common + rest).shared_bytes(of_text(common + "x" + rest))
    assert len(common) - 256 <= shared <= len(common) + 1


@given(st.integers(0, 6000), st.integers(0, 6000), st.integers(1, 7000))
def test_the_quick_search_agrees_with_the_exact_length(first, second, least):
    prompt = of_text("a" * first + "b" * 500)
    other = SimpleNamespace(fingerprint=of_text("a" * second + "c" * 500))
    assert bool(prompt.sharing([other], least)) == (prompt.shared_bytes(other.fingerprint) >= least)


def test_a_later_turn_continues_its_own_conversation_only():
    assert continues(turn("a", 3), turn("a"))
    assert not continues(turn("a"), turn("a", 3))
    assert not continues(turn("b", 3), turn("a"))
    assert not continues(turn("a"), PromptFingerprint())


def test_a_shared_preamble_does_not_make_two_tasks_one_conversation():
    first, second = (fingerprint_of([*chat("preamble", 1), {"role": "user", "content": task}]) for task in "ab")
    assert not continues(second, first)


def test_an_edited_last_message_and_a_longer_text_continue():
    edited = [*chat("a", 2)[:-1], {"role": "user", "content": "edited"}]
    assert continues(fingerprint_of(edited), turn("a", 2))
    assert continues(of_text("a" * 1000 + "b"), of_text("a" * 1000))


def test_other_tools_share_nothing_because_they_come_first():
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert fingerprint_of(chat("a", 1), tools=tools).shared_bytes(turn("a")) == 0

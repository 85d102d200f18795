"""Aider, started by `hostler launch` on a scripted model. It has no tools and no subagents: its edits are text."""

import json

import pytest

from hostler.cli.launch.agents import AGENTS
from support.agents import Desk

pytestmark = pytest.mark.slow


def test_it_reads_edits_and_runs_although_the_engine_is_killed_inside_the_edit(lab):
    desk = Desk(lab)
    script = desk.project / "answer.sh"
    script.write_text("echo $((6 * 9))\n")
    edit = {"says": "answer.sh\n```\necho $((6 * 7007))\nexit 1\n```\n", "dies": True}
    coder = desk.serve({"job": [edit, {"says": "All done."}]})

    printed = desk.ask("aider", "[job 0]", "--auto-test", "--test-cmd", "sh answer.sh", "--no-auto-lint", "answer.sh")
    prompts = coder.prompts("job")
    assert "6 * 9" in json.dumps(prompts[0])
    assert script.read_text() == "echo $((6 * 7007))\nexit 1\n"
    assert "42042" in json.dumps(prompts[-1])
    assert "All done." in printed
    assert "Unknown context window" not in printed
    assert len(coder.seen("start")) == 2
    assert desk.outcomes() == {"ok"}


def test_a_long_chat_is_compacted_in_time_at_the_least_context_that_gets_no_warning(lab):
    """Aider sums a chat up only after an edit, so each turn has one."""
    desk = Desk(lab)
    count = desk.project / "count.txt"
    count.touch()
    replies = [{"says": f"{'word ' * 800}\n\ncount.txt\n```\n{number}\n```\n"} for number in range(14)]
    coder = desk.serve({"job": [*replies, {"says": "All done."}]}, context=AGENTS["aider"].least_context)

    typed = "[job 0]\n" + "Go on.\n" * len(replies)
    assert "All done." in desk.launch("aider", "--no-git", "--no-fancy-input", "--no-pretty", "count.txt", typed=typed)
    assert count.read_text() == "13\n"
    assert coder.summaries()
    assert coder.seen("overflow") == []
    assert desk.outcomes() == {"ok"}

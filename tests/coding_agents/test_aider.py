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
    """Aider 0.86 throws away the summaries that it makes after an edit, so this has it sum up a restored chat."""
    desk = Desk(lab)
    turns = "".join(f"#### Go on.\n\n{'word ' * 800}\n\n" for _ in range(14))
    (desk.project / ".aider.chat.history.md").write_text(f"#### [job 0]\n\nSo.\n\n{turns}")
    coder = desk.serve({"job": [{"says": "All done."}]}, context=AGENTS["aider"].least_context)

    assert "All done." in desk.ask("aider", "[job 0]", "--restore-chat-history")
    assert coder.summaries()
    assert coder.seen("overflow") == []
    assert desk.outcomes() == {"ok"}

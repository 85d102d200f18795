"""Claude Code, Codex and opencode work through jobs of tool calls, started by `hostler launch` on a scripted model."""

import json
from itertools import pairwise

import pytest

from hostler.cli.launch.agents import AGENTS
from support.agents import CONTEXT, Desk

pytestmark = pytest.mark.slow

DONE = {"says": "All done."}


def call(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


class Claude:
    name = "claude"

    def read(self, path):
        return call("Read", file_path=str(path))

    def edit(self, path, old, new):
        return call("Edit", file_path=str(path), old_string=old, new_string=new)

    def run(self, command):
        return call("Bash", command=command)

    def delegate(self, prompt):
        # A model that asks for one of Anthropic's must get the local one.
        options = {"subagent_type": "general-purpose", "model": "haiku", "run_in_background": False}
        return [call("Agent", description="Help", prompt=prompt, **options)]


class Codex:
    name = "codex"

    def read(self, path):
        return self.run(f"cat {path.name}")

    def edit(self, path, old, new):
        patch = f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{old}\n+{new}\n*** End Patch\n"
        return call("apply_patch", input=patch)

    def run(self, command):
        return call("exec_command", cmd=command, login=False)

    def delegate(self, prompt):
        return [
            call("multi_agent_v1__spawn_agent", message=prompt),
            call("multi_agent_v1__wait_agent", targets=["@ID@"], timeout_ms=60000),
        ]


class Opencode:
    name = "opencode"

    def read(self, path):
        return call("read", filePath=str(path))

    def edit(self, path, old, new):
        return call("edit", filePath=str(path), oldString=old, newString=new)

    def run(self, command):
        return call("bash", command=command)

    def delegate(self, prompt):
        return [call("task", description="Help", prompt=prompt, subagent_type="general")]


@pytest.fixture(params=[Claude(), Codex(), Opencode()], ids=lambda agent: agent.name)
def agent(request):
    return request.param


@pytest.fixture
def desk(lab):
    return Desk(lab)


def results_in(messages):
    return json.dumps([message["content"] for message in messages if message["role"] == "tool"])


def test_it_reads_edits_and_runs_and_each_turn_extends_the_last(desk, agent):
    script = desk.project / "answer.sh"
    script.write_text("echo $((6 * 9))\n")
    edit = agent.edit(script, "echo $((6 * 9))", 'echo "é $((6 * 7007))"')
    coder = desk.serve({"job": [agent.read(script), edit, agent.run("sh answer.sh"), DONE]})

    assert "All done." in desk.ask(agent.name, "[job 0]")
    prompts = coder.prompts("job")
    assert "6 * 9" in results_in(prompts[1])
    assert script.read_text() == 'echo "é $((6 * 7007))"\n'
    assert "42042" in results_in(prompts[3])
    # Otherwise an engine would have to read the whole prompt again.
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    assert desk.outcomes() == {"ok"}


def test_a_subagent_works_on_the_same_model_and_reports_back(desk, agent):
    errand = [agent.run("echo here > errand.txt"), {"says": "The errand is run."}]
    coder = desk.serve({"job": [*agent.delegate("[errand 0]"), DONE], "errand": errand})

    assert "All done." in desk.ask(agent.name, "[job 0]")
    assert (desk.project / "errand.txt").read_text() == "here\n"
    assert "[job 0]" not in json.dumps(coder.prompts("errand"))
    assert "The errand is run." in results_in(coder.prompts("job")[-1])
    assert desk.outcomes() == {"ok"}


def test_a_long_job_is_compacted_in_time_at_the_least_context_that_gets_no_warning(desk, agent):
    """Each of its 14 commands prints 2,200 tokens."""
    steps = [agent.run(f"echo {number} >> log; cat page.txt") for number in range(14)]
    (desk.project / "page.txt").write_text("".join(f"{number:>3} {'word ' * 15}\n" for number in range(110)))
    coder = desk.serve({"job": [*steps, DONE]}, context=AGENTS[agent.name].least_context)

    assert "All done." in desk.ask(agent.name, "[job 0]")
    assert (desk.project / "log").read_text().split() == [str(number) for number in range(14)]
    assert [summary for summary in coder.summaries() if "[job 0]" not in summary]
    assert coder.seen("overflow") == []
    assert desk.outcomes() == {"ok"}


def test_a_job_outlasts_results_that_are_longer_than_the_context(desk, agent):
    book = desk.project / "book.txt"
    book.write_text("".join(f"{number:>4} {'word ' * 15}\n" for number in range(CONTEXT // 16)))
    chapter = desk.project / "chapter.txt"
    chapter.write_text(book.read_text()[: CONTEXT * 2])
    steps = [agent.read(chapter), agent.run("cat book.txt"), agent.read(book), agent.run("head -n 350 book.txt")]
    coder = desk.serve({"job": [*steps, DONE]})

    assert "All done." in desk.ask(agent.name, "[job 0]")
    assert coder.seen("overflow") == []


def test_a_call_arrives_once_and_whole_although_the_engine_is_killed_inside_it(desk, agent):
    coder = desk.serve({"job": [{**agent.run("echo once and whole >> log"), "dies": True}, DONE]})

    assert "All done." in desk.ask(agent.name, "[job 0]")
    assert (desk.project / "log").read_text() == "once and whole\n"
    assert len(coder.seen("start")) == 2
    # So it was Hostler that recovered, and not the agent that tried again.
    assert desk.outcomes() == {"ok"}

"""Each family's tool calls, under its real template, are read in the same way on every engine.

Our workers are slow to start, so each runs only some of the families. With ALL_FAMILIES=1 every engine runs them all.
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jinja2 import Environment

from hostler_backends.call_formats import CallFormat, call_format_of
from hostler_backends.engines.tool_template import with_tools
from hostler_backends.workers.markup import ReplyStart, markup_of
from hostler_backends.workers.parts import PartReader, ToolCall
from support import real, reciter
from support.call_families import CLOCK, EDIT, FAMILIES, RECITED, TOOLS, WEATHER
from support.harness import HELLO, events_of

pytestmark = pytest.mark.engines

THOUGHT = "Hm, so."
ONE_THREAD = {"llama-server": ["-t", 1], "llama-cpp-python": ["--n_threads", 1, "--n_threads_batch", 1], "mlx-lm": []}

USUAL_FAMILIES = {
    "llama-server": FAMILIES,
    "mlx-lm": ["qwen3.5", "gemma-4", "gpt-oss", "ministral", "glm-4.7", "lfm2.5", "llama-3.1"],
    "llama-cpp-python": ["gemma-4", "gpt-oss", "ministral"],
}
CASES = [
    (name, engine)
    for engine, names in USUAL_FAMILIES.items()
    for name in (FAMILIES if os.environ.get("ALL_FAMILIES") else names)
    # Under that template, llama-server's grammar makes the model write `[ARGS]` twice.
    if (name, engine) != ("mistral-small", "llama-server")
]


def render(template, messages, **variables):
    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    compiled = environment.from_string(re.sub(r"{%-? (end)?generation -?%}", "", template))
    return compiled.render(messages=messages, bos_token="", eos_token="", strftime_now=str, **variables)


@pytest.fixture(scope="module")
def hostler(shared_lab):
    reciter.shipped("")
    real.need("mlx-lm")
    folder = shared_lab.folder
    program = Path(reciter.__file__)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(program.parents[1]), *sys.path])}
    subprocess.run([sys.executable, program, folder], check=True, env=env)
    models = {}
    for name, engine in [*CASES, ("minimax", "mlx-lm")]:
        source = folder / (name if engine == "mlx-lm" else f"{name}.gguf")
        settings = {"source": str(source), "engine": engine, "context": 4096, "args": ONE_THREAD[engine]}
        models[f"{name}-{engine}"] = settings
    return shared_lab.hostler(models=models)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def parrot(request, hostler):
    name, engine = request.param
    yield Parrot(hostler, name, real.need(engine))
    hostler.http.post("/hostler/unload", json={"model": f"{name}-{engine}"}).raise_for_status()


class Parrot:
    """One family's reciter on one engine."""

    def __init__(self, hostler, name, engine):
        self.name = name
        self.engine = engine
        self.family = RECITED[name]
        self.thought = THOUGHT if self.family.reasoning else ""
        self._hostler = hostler
        self._model = f"{name}-{engine}"
        template = reciter.template_of(self.family)
        # Mistral's own system message is long.
        self._system = [{"role": "system", "content": "Obey."}] if "default_system_message" in template else []
        prompt = render(
            template, [{"role": "user", "content": "MARK"}], add_generation_prompt=True, enable_thinking=True
        )
        self._rest_of_prompt = prompt.partition("MARK")[2]

    def capabilities(self):
        return self._hostler.http.post("/api/show", json={"model": self._model}).json()["capabilities"]

    def fields(self, reply):
        """The fields of a chat that makes the model write a reply."""
        message = {"role": "user", "content": reciter.message_for(self.family, reply, self._rest_of_prompt)}
        return {"messages": [*self._system, message], "tools": TOOLS, "temperature": 0, "max_tokens": 600}

    def say(self, reply, stream=False, **fields):
        """Makes the model write a reply. It returns the client's reasoning, answer, calls and finish reason."""
        response = self._hostler.chat(self._model, stream=stream, **self.fields(reply) | fields)
        assert response.status_code == 200, response.text
        return self._summary(events_of(response)[:-1] if stream else [response.json()], stream)

    def say_and_be_killed(self, reply, last_text, **fields):
        """Does the same, but kills the worker as soon as it has sent a text."""
        (worker,) = (each for each in self._hostler.workers("ready") if each["model"] == self._model)
        events = []
        with self._hostler.stream(self._model, **self.fields(reply) | fields) as response:
            for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
                events.append(json.loads(line.removeprefix("data: ")))
                assert "error" not in events[-1], line
                if worker and "".join(self._summary(events, stream=True)[:2]).endswith(last_text):
                    os.kill(worker["pid"], signal.SIGKILL)
                    worker = None
        return self._summary(events, stream=True)

    def _summary(self, events, stream):
        choices = [event["choices"][0] for event in events]
        deltas = [choice["delta" if stream else "message"] for choice in choices]

        calls = []
        for piece in (call["function"] for delta in deltas for call in delta.get("tool_calls") or ()):
            if piece.get("name"):
                calls.append([piece["name"], ""])
            calls[-1][1] += piece.get("arguments", "")
        return (
            "".join(delta.get("reasoning_content") or "" for delta in deltas).strip(),
            "".join(delta.get("content") or "" for delta in deltas).strip(),
            [(name, json.loads(arguments)) for name, arguments in calls],
            choices[-1]["finish_reason"],
        )


def test_reasoning_text_and_typed_calls_are_streamed(parrot):
    calls = [EDIT, CLOCK][: parrot.family.most_calls]
    reply = parrot.family.reply(THOUGHT, "Let me look.", calls)
    assert parrot.say(reply, stream=True) == (parrot.thought, "Let me look.", calls, "tool_calls")
    assert parrot.capabilities() == ["completion", "tools", *(["thinking"] if parrot.thought else [])]


def test_a_named_tool_is_the_one_that_is_called(parrot):
    # llama-server lets LFM2 call a tool that was not offered.
    is_held = not (parrot.name.startswith("lfm") and parrot.engine == "llama-server")
    reply = parrot.family.reply(THOUGHT, calls=[("xxxxxxx", WEATHER[1]) if is_held else WEATHER])
    named = {"type": "function", "function": {"name": "weather"}}
    assert parrot.say(reply, tool_choice=named) == (parrot.thought, "", [WEATHER], "tool_calls")


def test_an_answer_may_take_the_place_of_a_call(parrot):
    assert parrot.say(parrot.family.reply(THOUGHT, "It rains.")) == (parrot.thought, "It rains.", [], "stop")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "engine"), [("qwen3.5", "llama-server"), ("qwen3.5", "mlx-lm"), ("gemma-4", "llama-cpp-python")]
)
def test_a_call_survives_its_worker(hostler, name, engine, tool_choice):
    parrot = Parrot(hostler, name, real.need(engine))
    model = f"{name}-{engine}"
    call = (EDIT[0], {**EDIT[1], "code": "long" * 50})
    text = "Let me look." if tool_choice == "auto" else ""
    reply = parrot.family.reply(THOUGHT, text, [call])
    expected = (THOUGHT, text, [call], "tool_calls")
    resumes = hostler.metric("resumes_total", model=model) or 0
    # On a busy machine, the worker may have written all of the call before the signal gets there.
    for _ in range(10):
        assert parrot.say(reply, tool_choice=tool_choice) == expected
        assert parrot.say_and_be_killed(reply, text or THOUGHT, tool_choice=tool_choice) == expected
        if hostler.metric("resumes_total", model=model) > resumes:
            return
    pytest.fail("the worker was never killed inside the call")


def test_another_format_is_read_by_mlx_lms_own_parser(hostler):
    parrot = Parrot(hostler, "minimax", "mlx-lm")
    reply = parrot.family.reply(THOUGHT, calls=[WEATHER, CLOCK])
    assert parrot.say(reply, tool_choice="required") == (THOUGHT, "", [WEATHER, CLOCK], "tool_calls")


def all_templates():
    """Each of llama.cpp's templates, as a worker gets it."""
    for file in sorted(reciter.shipped("").parent.glob("*.jinja")):
        template = file.read_text()
        yield file.stem, with_tools(template) or template


def test_a_template_whose_format_is_recognised_writes_calls_that_its_parser_reads():
    name, arguments = WEATHER
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
    history = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
    unread = set()
    for template_name, template in all_templates():
        markup = markup_of(template)
        if markup.calls and template == reciter.shipped(template_name).read_text():
            text = render(template, history, tools=TOOLS).rpartition("Hello")[2]
            reader = PartReader(markup, TOOLS, ReplyStart(markup.initial_state))
            parts = reader.feed(text.removeprefix("<|end|>"))
            if [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)] != [WEATHER]:
                unread.add(template_name)
    assert unread <= {"LFM2-8B-A1B", "LFM2.5-Instruct"}  # These leave earlier calls out.


def test_tools_are_listed_for_every_template_whose_calls_mlx_lm_parses():
    real.need("mlx-lm")
    script = """
import json, sys
from types import SimpleNamespace
from mlx_lm.tokenizer_utils import _infer_tool_parser
tokenizers = [SimpleNamespace(chat_template=template, get_vocab=dict) for template in json.load(sys.stdin)]
print(json.dumps([_infer_tool_parser(tokenizer) for tokenizer in tokenizers]))
"""
    templates = dict(all_templates())
    output = subprocess.check_output([sys.executable, "-c", script], input=json.dumps([*templates.values()]), text=True)
    parsers = dict(zip(templates, json.loads(output), strict=True))
    mistaken = {"MiniMax-M3", "IFM-K2-Horizon"}  # mlx-lm takes these for formats that they only resemble.
    by_tokens = {"Kimi-K3"}  # mlx-lm knows this one by its vocabulary.
    formats = {name: call_format_of(template) for name, template in templates.items()}
    assert {name for name in templates if parsers[name] and not formats[name]} <= mistaken
    assert {name for name in templates if formats[name] is CallFormat.MLX_LM and not parsers[name]} <= by_tokens

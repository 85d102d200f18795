"""`hostler chat`, through pipes and in a terminal."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from support.harness import HOSTLER, TIMED_GAP, alive, config_text, free_port, wait_until
from support.terminal import CTRL_C, CTRL_D, LEFT, UP, Terminal

PROMPT = ">>> "


@pytest.fixture(scope="module")
def served(shared_lab):
    worker = shared_lab.scripted()
    return worker, shared_lab.serving(worker)


@pytest.fixture
def worker(served):
    served[0].follow()
    return served[0]


@pytest.fixture
def url(served):
    return served[1].url


def stream_of(*deltas, finish="stop"):
    """A script's `raw` stream, with one event for each delta."""
    choices = [{"index": 0, "delta": delta} for delta in deltas] + [{"index": 0, "delta": {}, "finish_reason": finish}]
    return [f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n" for choice in choices]


def last_messages(worker):
    return [(message["role"], message["content"]) for message in worker.seen("request")[-1]["body"]["messages"]]


def piped(lab, *arguments, data=b""):
    result = subprocess.run([*HOSTLER, "chat", *arguments], input=data, capture_output=True, env=lab.env, timeout=60)
    assert b"Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def send(terminal, keys):
    """Types a message at the prompt, and returns what is shown up to the next prompt."""
    terminal.type(f"{keys}\r")
    terminal.expect("\n")
    return terminal.expect(PROMPT)


def opened(lab, *arguments, **options):
    terminal = Terminal(lab, "chat", "m", *arguments, **options)
    terminal.expect(PROMPT)
    return terminal


def test_a_prompt_and_piped_input_are_one_message(lab, worker, url):
    worker.follow(gap=TIMED_GAP)
    status, answer, rest = piped(lab, "m", "--url", url, "Sum", "up:", data=b"  caf\xc3\xa9 \xff\n")
    assert (status, answer) == (0, "one two three\n")
    assert last_messages(worker) == [("user", "Sum up:\n\n  café \ufffd")]
    speed = re.fullmatch(r"\[3 tokens, ([\d,.]+) tokens/s, first token after [\d.]+ s\]\n", rest)
    assert float(speed[1].replace(",", "")) > 0


def test_a_pipe_gets_only_the_answer_and_no_control_characters(lab, worker, url):
    thought = [{"reasoning_content": "\nLet me \x1b[2J"}, {"reasoning_content": "think.\n"}]
    answer = ["\n\n", "a\x1b", "]52;c;aGk=\x07\x9b1m\r\n", "\n\tb\u2028👩\u200d💻[red]", "\n\n"]
    worker.follow(raw=stream_of(*thought, *({"content": text} for text in answer), finish="length"))
    status, shown, rest = piped(lab, "m", "--url", url, data=b"Hello")
    assert (status, shown) == (0, "a\\x1b]52;c;aGk=\\x07\\x9b1m\n\n\tb\u2028👩\u200d💻[red]\n")
    assert rest.startswith("[thinking]\nLet me \\x1b[2Jthink.\n[end of thinking]\n\nThe reply was cut short")


def test_a_failure_names_its_cause_and_exits_with_1(lab, worker, url):
    worker.follow(status=400, body={"error": {"message": "no \x1b[31m thanks"}})
    for arguments, cause in [
        (["m", "--url", url], "There is nothing to answer"),
        (["mm", "Hi", "--url", url], "Did you mean m?"),
        (["m", "Hi", "--url", f"127.0.0.1:{free_port()}"], "No Hostler answers"),
        (["m", "Hi", "--url", url], "no \\x1b[31m thanks"),
    ]:
        status, answer, rest = piped(lab, *arguments)
        assert (status, answer) == (1, "")
        assert cause in rest


def test_a_chat_has_a_history_line_editing_and_commands(lab, worker, url):
    worker.follow(raw=stream_of({"reasoning_content": "Hm."}, {"content": "Yes."}))
    terminal = opened(lab, "--url", url)
    shown = send(terminal, f"helo{LEFT}l")
    assert re.search(r"\x1b\[2m\[thinking\].*Hm\..*\[end of thinking\].*\x1b\[0m\s*Yes\.\n.*first token", shown, re.S)
    send(terminal, f"{UP} again")
    assert last_messages(worker) == [("user", "hello"), ("assistant", "Yes."), ("user", "hello again")]
    assert worker.seen("request")[-1]["body"]["messages"][1]["reasoning_content"] == "Hm."

    assert "There is no command /claer" in send(terminal, "/claer")
    assert "/system TEXT" in send(terminal, "/help")
    send(terminal, "/system Be brief.")
    send(terminal, "/clear")
    send(terminal, '"""\r/etc/hosts\r\r  two"""')
    assert last_messages(worker) == [("system", "Be brief."), ("user", "/etc/hosts\n\n  two")]
    terminal.type("/bye\r")
    assert terminal.exit_status() == 0


def test_a_chat_outlasts_a_refusal_and_leaves_that_message_out(lab, worker, url):
    with (lab.folder / "answers").open("w") as answers:
        terminal = opened(lab, "--url", url, stdout=answers)
    worker.follow(status=400, body={"error": {"message": "too long", "code": "context_length_exceeded"}})
    assert "/clear begins a new conversation" in send(terminal, "first")
    worker.follow()
    send(terminal, "second")
    assert last_messages(worker) == [("user", "second")]
    terminal.type(CTRL_D)
    assert terminal.exit_status() == 0
    assert (lab.folder / "answers").read_text() == "one two three\n"


def own_hostler(lab, worker):
    """Opens a chat where no Hostler is running."""
    config = lab.folder / "config.yaml"
    config.write_text(config_text(listen=f"127.0.0.1:{free_port()}", models={"m": worker.variant()}))
    return opened(lab, "--config", config)


def test_ctrl_c_stops_a_reply_but_neither_the_chat_nor_its_own_hostler(lab):
    worker = lab.scripted()
    terminal = own_hostler(lab, worker)
    send(terminal, "warm up")
    send(terminal, "/clear")

    worker.follow(gate="never")
    terminal.type("unanswered\r")
    terminal.expect("[waiting for the model]")
    terminal.type(CTRL_C)
    assert "[stopped]" in terminal.expect(PROMPT)

    worker.follow(gate="never", gate_after=2)
    terminal.type("count\r")
    terminal.expect("one two")
    terminal.type(CTRL_C)
    assert "[stopped]" in terminal.expect(PROMPT)
    wait_until(lambda: len(worker.seen("hung_up")) == len(worker.seen("request")) - 1)

    worker.follow()
    assert "one two three" in send(terminal, "go on")
    assert last_messages(worker) == [("user", "count"), ("assistant", "one two"), ("user", "go on")]
    assert len(worker.seen("start")) == 1

    started = psutil.Process(terminal.process.pid).children(recursive=True)
    terminal.type(CTRL_D)
    assert terminal.exit_status() == 0
    assert worker.seen("start")[0]["pid"] in [process.pid for process in started]
    assert [process for process in started if alive(process.pid)] == []


@pytest.mark.parametrize("ending", ["hang-up", signal.SIGTERM, signal.SIGKILL])
def test_its_own_hostler_ends_however_the_chat_does(lab, ending):
    terminal = own_hostler(lab, lab.scripted())
    started = psutil.Process(terminal.process.pid).children()
    assert any("serve" in process.cmdline() for process in started)
    if ending == "hang-up":
        terminal.hang_up()
    else:
        terminal.process.send_signal(ending)
    terminal.process.wait(30)
    wait_until(lambda: not any(alive(process.pid) for process in started))

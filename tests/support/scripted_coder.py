"""A model that works through a job of tool calls for a real agent: `scripted_coder.py FOLDER PORT`.

FOLDER/script.json has its `context`, and its `jobs`, each a list of steps:

    tool, arguments   the call that it makes. In the arguments, @ID@ is the first UUID of the last tool result.
    says              the text that it writes in place of a call, which ends its turn
    dies              the first time, the process is killed half way through the arguments or the text

Like a real model, it remembers nothing, and knows how far it has got only from its prompt. A job starts with
`[NAME 0]` in a prompt. It writes `[NAME 1]` before its first step, and so on, and it puts the latest mark in a summary
if it is asked for one. So a job ends only if every turn, and every compaction, reached it whole.

It counts four characters as a token, and refuses a prompt that is too long in llama-server's words. It appends what
happens to FOLDER/events.jsonl, and stops by itself after ten minutes.
"""

import json
import os
import re
import signal
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[1])
MARK = re.compile(r"\[(\w+) (\d+)\]")
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def note(event, **details):
    with (FOLDER / "events.jsonl").open("a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


def text_of(message):
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def progress(messages, jobs):
    """Returns the job that is mentioned first, its steps so far, and the messages since. The job may be None."""
    marks = [
        (job, int(done), index)
        for index, message in enumerate(messages)
        for job, done in MARK.findall(text_of(message))
        if job in jobs
    ]
    if not marks:
        return None, 0, []
    # The marks of any later job are a subagent's.
    job = marks[0][0]
    done, index = max((done, index) for name, done, index in marks if name == job)
    return job, done, messages[index + 1 :]


def reply_to(body, jobs):
    """Returns the text that is still to be written, and the step that it belongs to, which may be empty."""
    messages = body["messages"]
    begun = ""
    if messages[-1]["role"] == "assistant":
        begun = text_of(messages[-1])
        messages = messages[:-1]
    job, done, since = progress(messages, jobs)
    if job is None:
        return "Hello.", {}
    is_asked_to_sum_up = any(each["role"] == "user" and "summary" in text_of(each).lower() for each in since)
    # A request for a title or a summary may also come as a chat of its own, with no tools and no earlier reply.
    is_aside = not body.get("tools") and all(each["role"] != "assistant" for each in messages)
    if is_asked_to_sum_up or is_aside:
        return f"<summary>Summed up at [{job} {done}]</summary>", {}
    step = jobs[job][done]
    text = f"[{job} {done + 1}]"
    if "says" in step:
        text += f"\n{step['says']}"
    return text.removeprefix(begun), step


def arguments_of(step, messages):
    results = [text_of(message) for message in messages if message["role"] == "tool"]
    found = UUID.search(results[-1]) if results else None
    return json.dumps(step["arguments"]).replace("@ID@", found[0] if found else "")


def die_once(step):
    if step.get("dies") and not (FOLDER / "died").exists():
        (FOLDER / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def begin(self, status, content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def do_GET(self):
        self.begin(200 if self.path == "/health" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            self.begin(404)
            return
        script = json.loads((FOLDER / "script.json").read_text())
        tokens = len(json.dumps([body["messages"], body.get("tools")])) // 4
        if tokens >= script["context"]:
            note("overflow", tokens=tokens)
            error = {"type": "exceed_context_size_error", "n_prompt_tokens": tokens, "n_ctx": script["context"]}
            self.begin(400)
            self.wfile.write(json.dumps({"error": {**error, "message": "too long"}}).encode())
            return
        text, step = reply_to(body, script["jobs"])
        if self.headers["X-Request-Id"] != "hostler-probe":
            note("request", tokens=tokens, body=body, reply=text)
        self.begin(200, "text/event-stream")
        half = len(text) // 2
        self.send_delta({"role": "assistant", "content": text[:half]})
        if "says" in step:
            die_once(step)
        self.send_delta({"content": text[half:]})
        if "tool" in step:
            self.send_call(step, arguments_of(step, body["messages"]))
        self.send_delta({}, "tool_calls" if "tool" in step else "stop")
        self.send_chunk(choices=[], usage={"prompt_tokens": tokens, "completion_tokens": 9, "total_tokens": tokens + 9})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_call(self, step, arguments):
        half = len(arguments) // 2
        function = {"name": step["tool"], "arguments": arguments[:half]}
        call = {"index": 0, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        self.send_delta({"tool_calls": [call]})
        die_once(step)
        self.send_delta({"tool_calls": [{"index": 0, "function": {"arguments": arguments[half:]}}]})

    def send_delta(self, delta, finish=None):
        self.send_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def send_chunk(self, **members):
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "inner", **members}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


if __name__ == "__main__":
    signal.alarm(600)
    note("start")
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()

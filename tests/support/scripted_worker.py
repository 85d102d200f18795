"""An OpenAI server that does as it is told: `scripted_worker.py FOLDER PORT`.

Its script is FOLDER/script.json, read at every request, overlaid with the request's own `script` field:

    models, key, tls, prefix   what it lists, the key it wants, its certificate file, and its path (/v1)
    owned_by                   what its list says it is
    says                       print this at the start
    fail_at_start              print this and exit
    stubborn, child            ignore SIGTERM; start a child that "stays" in the group, "leaves" it, or is a "daemon"
    health                     "hang", or the status of GET /health
    only                       the one route that it has
    template                   it has `/apply-template`: "lax", "alternating", or the status that the route answers
    status, body, headers      answer with these
    words                      the tokens, `times` over; `gap` is the seconds between them
    endless                    ignore `max_tokens`, and repeat the first token for ever
    gate, gate_after           after that many tokens, wait until the file FOLDER/<gate> exists
    break_after, break_by      after that many tokens: "exit", "close", "end", "done" or "error"; or it hangs:
                               "sleep", "spin", or "ping" with comments from a timer
    silence, silence_by        seconds before the first token, spent in "sleep", "spin" or "report"
    raw                        pieces of text to send as the stream; `then` breaks off after them, as `break_by` does
    turns                      a script for each stream in turn, counted across restarts
    echo                       embed each input as its length, so many times
    quiet                      keep no record of requests
    whole                      ignore `stream`
    events                     send a transcript or speech as events if that is asked for
    once                       follow the request's script only the first time that any worker sees it

It continues a trailing assistant message or a prompt that ends with its own words, and obeys `max_tokens`.
Its words are also its transcript of any form, whose `script` field is JSON, and the pieces of its speech.
It appends what happens to FOLDER/events.jsonl, and stops by itself after ten minutes.
"""

import base64
import hashlib
import json
import os
import select
import signal
import socketserver
import subprocess
import sys
import time
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler
from itertools import chain, pairwise
from pathlib import Path

FOLDER = Path(sys.argv[1])
WORDS = ["one", " two", " three"]
FAILURE = {"error": {"message": "scripted failure"}}
ROLES_MUST_ALTERNATE = {"error": {"message": "Jinja Exception: roles must alternate"}}


def script():
    return json.loads((FOLDER / "script.json").read_text())


def note(event, **details):
    with (FOLDER / "events.jsonl").open("a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


def breaks_template(body):
    roles = [message["role"] for message in body.get("messages", ())]
    return ("user", "user") in pairwise(roles) and script().get("template") == "alternating"


def read_form(content_type, data):
    """A form as an object. A repeated field is a list, and a file is its name, type and checksum."""
    fields = {}
    for part in BytesParser().parsebytes(f"Content-Type: {content_type}\r\n\r\n".encode() + data).get_payload():
        content = part.get_payload(decode=True)
        if part.get_filename():
            value = [part.get_filename(), part.get_content_type(), hashlib.sha256(content).hexdigest()]
        else:
            value = content.decode()
        fields.setdefault(part.get_param("name", header="content-disposition"), []).append(value)
    form = {name: values[0] if len(values) == 1 else values for name, values in fields.items()}
    return form | {"script": json.loads(form["script"])} if "script" in form else form


def first_time(name):
    try:
        (FOLDER.parent / f"once-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def route(self, plan):
        if plan.get("key") and self.headers["Authorization"] != f"Bearer {plan['key']}":
            return self.answer(401, {"error": {"message": f"bad key: {self.headers['Authorization']}"}})
        route = self.path.removeprefix(plan.get("prefix", "/v1"))
        if self.path != plan.get("prefix", "/v1") + route or plan.get("only", route) != route:
            return self.answer(404, {"detail": "Not Found"})
        return route

    def answer(self, status, value, headers=None):
        body = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(status)
        for name, text in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, text)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        plan = script()
        note("get", path=self.path)
        if self.path == "/health":
            while script().get("health") == "hang":
                time.sleep(0.01)
            self.answer(script().get("health", 200), {})
        elif route := self.route(plan):
            listing = {"data": [{"id": name, "owned_by": plan.get("owned_by")} for name in plan.get("models", ["m"])]}
            self.answer(*((200, listing) if route == "/models" else (404, {})))

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        is_form = self.headers.get_content_type() == "multipart/form-data"
        body = read_form(self.headers["Content-Type"], data) if is_form else json.loads(data)
        if self.path == "/apply-template":
            self.render(body)
            return
        own = body.get("script", {})
        plan = script() | (own if "once" not in own or first_time(own["once"]) else {})
        probe = self.headers["X-Request-Id"] == "hostler-probe"
        if not plan.get("quiet"):
            note("probe" if probe else "request", path=self.path, body=body, headers=dict(self.headers))
        route = self.route(plan)
        if route is None:
            return
        if "status" in plan:
            self.answer(plan["status"], plan.get("body", FAILURE), plan.get("headers"))
        elif breaks_template(body):
            self.answer(500, ROLES_MUST_ALTERNATE)
        elif route == "/embeddings":
            inputs = body["input"] if isinstance(body["input"], list) and "echo" in plan else [None]
            vectors = [plan["echo"] * [len(text)] if "echo" in plan else [0.5, 0.25] for text in inputs]
            data = [{"object": "embedding", "index": n, "embedding": each} for n, each in enumerate(vectors)]
            self.answer(200, {"object": "list", "model": "inner", "data": data, "usage": {"prompt_tokens": 2}})
        elif route == "/rerank":
            self.answer(200, {"model": "inner", "results": [{"index": 0, "relevance_score": 0.5}]})
        elif "whole" in plan:
            self.answer(200, plan["whole"], plan.get("headers"))
        elif route.startswith("/audio/"):
            self.audio(plan, body, speaks=route == "/audio/speech")
        else:
            self.stream("text/event-stream", self.pieces(plan, body, chat=route == "/chat/completions"))

    def audio(self, plan, body, speaks):
        wants_events = body.get("stream_format") == "sse" if speaks else body.get("stream") == "true"
        if plan.get("events") and wants_events:
            self.stream("text/event-stream", self.audio_events(plan, speaks))
        elif speaks:
            self.stream("audio/mpeg", self.spoken(plan))
        else:
            self.stream("application/json", chain(['{"text": "'], self.spoken(plan), ['"}']))

    def audio_events(self, plan, speaks):
        kind = "speech.audio" if speaks else "transcript.text"

        def event(word):
            delta = {"audio": base64.b64encode(word.encode()).decode()} if speaks else {"delta": word}
            return f"data: {json.dumps({'type': f'{kind}.delta', **delta})}\n\n"

        yield from self.spoken(plan, event)
        if "break_after" not in plan:
            text = {} if speaks else {"text": "".join(plan.get("words", WORDS))}
            usage = {"type": "tokens", "input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
            yield f"data: {json.dumps({'type': f'{kind}.done', **text, 'usage': usage})}\n\n"

    def spoken(self, plan, frame=str):
        if "silence" in plan:
            yield from self.pass_time(plan["silence"], plan.get("silence_by", "sleep"))
        for sent, word in enumerate(plan.get("words", WORDS) * plan.get("times", 1)):
            if "gate" in plan and sent == plan.get("gate_after", 0):
                self.wait_for(FOLDER / plan["gate"])
            if sent == plan.get("break_after"):
                yield from self.break_off(plan.get("break_by", "exit"))
                return
            yield frame(word)

    def render(self, body):
        note("render")
        template = script().get("template", 404)
        if isinstance(template, int):
            self.answer(template, {})
        elif breaks_template(body):
            self.answer(500, ROLES_MUST_ALTERNATE)
        else:
            self.answer(200, {"prompt": json.dumps(body["messages"])})

    def stream(self, content_type, pieces):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            for piece in pieces:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece.encode()), piece.encode()))
            self.wfile.write(b"0\r\n\r\n")
        except OSError:
            note("hung_up")
            self.close_connection = True

    def pieces(self, plan, body, chat):
        if "turns" in plan and self.headers["X-Request-Id"] != "hostler-probe":
            turn = sum('"event": "turn"' in line for line in (FOLDER / "events.jsonl").read_text().split("\n"))
            note("turn")
            plan = plan["turns"][turn]
        if plan.get("raw") is None:
            yield from self.events(plan, body, chat)
            return
        yield from plan["raw"]
        if "then" in plan:
            yield from self.break_off(plan["then"])

    def events(self, plan, body, chat):
        identity = f"c{time.monotonic_ns()}"

        def event(text=None, finish=None, **members):
            output = {"delta": {"content": text} if text else {"role": "assistant"}} if chat else {"text": text or ""}
            envelope = {"id": identity, "object": "chat.completion.chunk", "created": 1, "model": "inner"}
            choices = [{"index": 0, **output, "finish_reason": finish}]
            return f"data: {json.dumps({**envelope, 'choices': choices, **members})}\n\n"

        words = plan.get("words", WORDS) * plan.get("times", 1)
        skipped = 0
        last = body["messages"][-1] if chat else {"role": "assistant", "content": body["prompt"]}
        said = last.get("content")
        if last["role"] == "assistant" and isinstance(said, str):
            # It skips the words that the request already ends with.
            skipped = max(n for n in range(len(words) + 1) if said.endswith("".join(words[:n])))
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or len(words) + 1
        words = words[skipped : skipped + limit]
        yield event()
        if "silence" in plan:
            yield from self.pass_time(plan["silence"], plan.get("silence_by", "sleep"))
        while plan.get("endless"):
            yield event(words[0])
        for sent, word in enumerate(words):
            if "gate" in plan and sent == plan.get("gate_after", 0):
                self.wait_for(FOLDER / plan["gate"])
            if sent == plan.get("break_after"):
                yield from self.break_off(plan.get("break_by", "exit"))
                return
            time.sleep(plan.get("gap", 0))
            yield event(word)
        yield event(finish="length" if len(words) == limit else "stop")
        usage = {
            "prompt_tokens": 7 + skipped,
            "completion_tokens": len(words),
            "total_tokens": 7 + skipped + len(words),
        }
        yield event(choices=[], usage={**usage, "prompt_tokens_details": {"cached_tokens": 2}})
        yield "data: [DONE]\n\n"

    def wait_for(self, gate):
        while not gate.exists():
            if select.select([self.connection], [], [], 0.005)[0]:
                raise ConnectionError

    def pass_time(self, seconds, how):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if how != "spin":
                time.sleep(left if how == "sleep" else 0.05)
            if how in ("report", "ping"):
                yield ": keepalive 1/2\n\n" if how == "report" else ": ping\n\n"

    def break_off(self, how):
        if how in ("sleep", "spin", "ping"):
            yield from self.pass_time(600, how)
        if how == "exit":
            os._exit(9)
        if how == "close":
            raise ConnectionError
        if how == "error":
            yield 'data: {"error": {"message": "out of memory"}}\n\n'
        if how in ("error", "done"):
            yield "data: [DONE]\n\n"


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


def start_child(kind):
    if kind == "daemon":
        return int(subprocess.check_output(["sh", "-c", "sleep 600 >/dev/null & echo $!"], start_new_session=True))
    return subprocess.Popen(["sleep", "600"], start_new_session=kind == "leaves", env={"PATH": os.defpath}).pid


def main():
    signal.alarm(600)
    plan = script()
    if plan.get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note("start", argv=sys.argv, env=dict(os.environ), child=start_child(plan["child"]) if "child" in plan else None)
    print(plan.get("says", ""), flush=True)
    if "fail_at_start" in plan:
        sys.exit(plan["fail_at_start"])
    server = Server(("127.0.0.1", int(sys.argv[2])), Handler)
    if "tls" in plan:
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(plan["tls"])
        server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()


if __name__ == "__main__":
    main()

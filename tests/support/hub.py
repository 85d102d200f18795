"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote, urlsplit

from support import files

COMMIT = "c" * 40


def weights(lab, rows=64, **options):
    """The bytes of a GGUF file, for a repo to hold."""
    return files.gguf(lab.folder / "weights", tensors={"a": ("Q8_0", 1024, rows)}, **options).read_bytes()


class Hub(ThreadingHTTPServer):
    """A running stand-in for the hub. `repos` maps each repo to its files' contents."""

    def __init__(self, stack, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = repos
        self.asked = []
        self.sent = []  # each file, and the offset that it was sent from
        self.stall_at = None
        self.claimed_size = None
        self.damages = False
        self.closing = Event()
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "NO_PROXY": "*", "HF_TOKEN": ""}
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        for step in (self.server_close, self.shutdown, self.closing.set):
            stack.callback(step)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(?:tree/main|resolve/\w+/(.+))", path)
        if match is None or match[1] not in hub.repos:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        contents = hub.repos[match[1]]
        if match[2] is None:
            return self.answer(200, json.dumps([self.entry(*each) for each in contents.items()]).encode(), {})
        data = contents[match[2]]
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.sent.append((match[2], start))
        return self.answer(206 if start else 200, data[start:][::-1] if hub.damages else data[start:], headers)

    do_HEAD = do_GET

    def entry(self, name, data):
        size = self.server.claimed_size or len(data)
        digest = hashlib.sha256(data).hexdigest()
        large = (
            {"lfs": {"oid": digest, "size": size, "pointerSize": 1}} if name.endswith((".gguf", ".safetensors")) else {}
        )
        return {"type": "file", "path": name, "size": size, "oid": digest, **large}

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            stall_at = self.server.stall_at
            self.wfile.write(body[:stall_at])
            if stall_at and len(body) > stall_at:
                self.server.closing.wait(60)

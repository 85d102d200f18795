"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote, urlsplit

from support import files

COMMIT = "c" * 40


def weights(lab, rows=64, **options):
    """The bytes of a GGUF file, for a repo to hold."""
    return files.gguf(lab.folder / "weights", tensors={"a": ("Q8_0", 1024, rows)}, **options).read_bytes()


def repo_of(folder):
    """The contents of a folder's files, for a repo to hold."""
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class Hub(ThreadingHTTPServer):
    """A running stand-in for the hub. `repos` maps each repo to its files' contents."""

    def __init__(self, stack, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = repos
        self.asked = []
        self.sent = []  # each file, and the offset that it was sent from
        self.sent_bytes = Counter()  # by file
        self.honours_ranges_end = True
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
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        start = int(first)
        part = data[start : int(last) + 1 if last and hub.honours_ranges_end else None]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        is_partial = len(part) < len(data)
        if is_partial:
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        if self.command == "GET":
            hub.sent.append((match[2], start))
            hub.sent_bytes[match[2]] += len(part)
        return self.answer(206 if is_partial else 200, part[::-1] if hub.damages else part, headers)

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
            with suppress(ConnectionError):  # A client may hang up once it has the start.
                self.wfile.write(body[:stall_at])
            if stall_at and len(body) > stall_at:
                self.server.closing.wait(60)

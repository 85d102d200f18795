"""The HTTP side that both Python workers share."""

import json
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from typing import Any


class Refusal(Exception):
    """The request is at fault, and the worker is fine."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def room_for_reply(prompt_tokens: int, context: int) -> int:
    if prompt_tokens == 0:
        raise Refusal("The prompt is empty. Send at least one token.")
    if prompt_tokens >= context:
        raise too_long(prompt_tokens, context)
    return context - prompt_tokens


def too_long(tokens: int, context: int) -> Refusal:
    return Refusal(f"The prompt has {tokens} tokens, and the context holds {context}.", "context_length_exceeded")


class Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Hostler cancels a request by hanging up
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Hostler logs the requests."""

    def do_GET(self) -> None:
        self.send_json(200 if self.path == "/health" else 404, {})

    def send_json(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, error: BaseException) -> None:
        code = error.code if isinstance(error, Refusal) else "invalid_request"
        self.send_json(400, {"error": {"message": str(error), "code": code}})

"""What every worker's HTTP server shares: a Unix socket, a thread for each request, and the form of its errors."""

import json
import socket
import sys
import traceback
from abc import ABC, abstractmethod
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from typing import Any

from .model import RequestError


class SocketServer(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Prints a request's traceback, unless Hostler only hung up."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class BaseHandler(BaseHTTPRequestHandler, ABC):
    """Answers the one request of a connection."""

    _streaming = False  # whether the headers of a stream have been sent

    @abstractmethod
    def _answer(self, data: bytes) -> None:
        """Answers a POST that has this body."""

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because Hostler logs the requests."""

    def do_GET(self) -> None:
        self._send_json(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        data = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            self._answer(data)
        except ConnectionError:
            raise
        except RequestError as error:
            self._send_error(error)
        except Exception as error:
            if self._streaming:
                raise  # the engine failed, and the stream's sudden end tells Hostler so
            message = f"{type(error).__name__}: {error}"
            if _is_failure_of_engine(error):
                traceback.print_exc()
                self._send_error(RequestError(message, "server_error", 500))
            else:
                self._send_error(RequestError(message))

    def _has_hung_up(self) -> bool:
        """Whether Hostler has closed the connection. It doesn't wait."""
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)  # b"" is the end of the stream
        except BlockingIOError:
            return False  # the connection is open, with nothing to read
        except OSError:
            return True

    def _send_error(self, error: RequestError) -> None:
        self._send_json(error.status, {"error": {"message": str(error), "type": error.code, "code": error.code}})

    def _send_json(self, status: int, value: object) -> None:
        self._send(status, "application/json", json.dumps(value).encode())

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _is_failure_of_engine(error: Exception) -> bool:
    """Whether an error before the stream is the worker's own. Templates and schemas raise those of every other kind."""
    # MLX and llama.cpp raise RuntimeError when they can't allocate or compute.
    is_of_request = isinstance(error, RecursionError | NotImplementedError)
    return isinstance(error, MemoryError | OSError | RuntimeError) and not is_of_request

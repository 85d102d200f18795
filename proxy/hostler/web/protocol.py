"""uvicorn's HTTP/1.1, with the limits that it lacks: on headers' size, and on clients that stop sending or reading."""

from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..dialects import openai
from ..errors import HostlerError

MAX_HEAD_BYTES = 64 * 2**10

_TOO_LARGE = HostlerError(
    431, "headers_too_large", f"The URL and headers are over {MAX_HEAD_BYTES >> 10} KiB. Send less."
)
_NOT_HTTP = HostlerError(
    400, "invalid_request", "That is not an HTTP/1.1 request. Hostler speaks http://, not https://."
)


class LimitedProtocol(HttpToolsProtocol):
    _in_head = True
    _head_bytes = 0  # what came while in the head, which may include some of the body
    _sending: float | None = 0  # for how long the client has been at this request; None between requests
    _unread = 0
    _not_reading = 0.0

    def tick(self, seconds: float, patience: float) -> None:
        """One sweep of all connections costs less than a timer for each request, and counts no time asleep."""
        unread = self.transport.get_write_buffer_size()
        self._not_reading = self._not_reading + seconds if 0 < self._unread <= unread else 0
        self._unread = unread
        if self._not_reading > patience:
            self.transport.abort()
        answering = self.pipeline or (self.cycle and not (self.cycle.more_body or self.cycle.response_complete))
        if self._sending is not None and not answering:
            self._sending += seconds
            if self._sending > patience:
                message = f"The request was not sent within {patience:g} s. Send it faster, or raise `client_timeout`."
                self._refuse(HostlerError(408, "request_timeout", message))

    def data_received(self, data: bytes) -> None:
        self._sending = self._sending or 0
        self._head_bytes += len(data) * self._in_head
        super().data_received(data)
        if self._in_head and self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            self._head_bytes = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(_TOO_LARGE)
                raise _TOO_LARGE.with_traceback(None)  # stops the parser
        self._in_head, self._head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head, self._sending = True, None
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(_NOT_HTTP)

    def _refuse(self, error: HostlerError) -> None:
        """It says why only to a client that has asked for something and has had no answer yet."""
        asked = self._head_bytes if self._in_head else not self.cycle.response_started
        if asked and not self.transport.is_closing():
            body = openai.error_body(error)
            head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()

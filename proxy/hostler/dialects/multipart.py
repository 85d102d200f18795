"""Reads a request's body as multipart/form-data, within the limits on its parts and its text."""

import logging
import re
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from hostler_backends.protocol.form import FILE, Form, Upload

from ..errors import HostlerError, bad_request
from .body import MAX_TEXT_BYTES

MAX_PARTS = 64

_SLICE_BYTES = 256 * 2**10  # The parser gets so much at a time, so that no call into C holds Python's lock for long.
_MAX_CONTENT_TYPE = 1024
_FIELD_NAME = re.compile(rb"[\w.\[\]-]{1,128}")
_HOW = "Send it as `curl -F model=NAME -F file=@speech.wav` does."

# It logs each mistake in a form. The client is told of that, and could otherwise fill the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass
class _Part:
    headers: dict[bytes, bytes] = field(default_factory=dict)
    content: list[memoryview] = field(default_factory=list)


class _Collector:
    """Keeps what the parser finds. A header's name or value may come in several pieces."""

    def __init__(self) -> None:
        self.parts: list[_Part] = []
        self.has_ended = False
        self._name = b""
        self._value = b""

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": self._add_to_name,
                "on_header_value": self._add_to_value,
                "on_header_end": self._end_header,
                "on_part_data": self._add_content,
                "on_end": self._end,
            },
        )

    def _begin_part(self) -> None:
        if len(self.parts) == MAX_PARTS:
            raise _too_many_parts()
        self.parts.append(_Part())

    def _add_to_name(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        self.parts[-1].headers[self._name.lower()] = self._value
        self._name = b""
        self._value = b""

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        self.parts[-1].content.append(memoryview(data)[start:end])

    def _end(self) -> None:
        self.has_ended = True


def read_form(body: bytes, content_type: bytes) -> Form:
    """Returns a form's text fields and its one file."""
    fields: dict[str, list[str]] = {}
    files = []
    text_bytes = 0
    for part in _split(body, _boundary_in(content_type)):
        _, options = parse_options_header(part.headers.get(b"content-disposition"))
        name = _field_name(options.get(b"name", b""))
        if name == FILE:
            files.append(_upload(part, options.get(b"filename")))
            continue
        text_bytes += sum(map(len, part.content))
        if text_bytes > MAX_TEXT_BYTES:
            message = f"The form has over {MAX_TEXT_BYTES >> 20} MiB beside its `{FILE}`. Send less."
            raise HostlerError(413, "request_too_large", message, param=name)
        fields.setdefault(name, []).append(_text(part, name))
    if len(files) != 1:
        raise bad_request(f"The form needs one `{FILE}`, and has {len(files)}. {_HOW}", FILE)
    return Form(fields, files[0])


def _boundary_in(content_type: bytes) -> bytes:
    kind, options = parse_options_header(content_type[:_MAX_CONTENT_TYPE])
    if kind.strip() != b"multipart/form-data":
        raise bad_request(f"The body must be a form, with the Content-Type multipart/form-data. {_HOW}")
    if not options.get(b"boundary"):
        raise bad_request("The Content-Type has no `boundary`. Leave that header to the library that makes the form.")
    return options[b"boundary"]


def _split(body: bytes, boundary: bytes) -> list[_Part]:
    collector = _Collector()
    delimiters = 0
    try:
        parser = collector.parser(boundary)
        for start in range(0, len(body), _SLICE_BYTES):
            piece = body[start : start + _SLICE_BYTES]
            # The parser goes byte by byte at whatever looks like the end of a part, which is slow if there are many.
            delimiters += piece.count(b"\r\n--" + boundary)
            if delimiters > MAX_PARTS + 1:
                raise _too_many_parts()
            parser.write(piece)
    except FormParserError as error:
        raise bad_request(f"The form can't be read: {error}. {_HOW}") from None
    if not collector.has_ended:
        raise bad_request("The form lacks its last boundary. Send all of it, with the `boundary` of its Content-Type.")
    return collector.parts


def _too_many_parts() -> HostlerError:
    message = f"The form has over {MAX_PARTS} parts. Send fewer fields, or use a boundary that is not in the file."
    return HostlerError(413, "request_too_large", message)


def _field_name(name: bytes) -> str:
    if not _FIELD_NAME.fullmatch(name):
        raise bad_request("Each part of the form needs a `name`, of up to 128 letters, digits and any of _.-[].")
    return name.decode()


def _upload(part: _Part, filename: bytes | None) -> Upload:
    # A server might take a text for a path to read or a URL to fetch.
    if filename is None:
        raise bad_request(f"`{FILE}` must be an uploaded file, and not a text. {_HOW}", FILE)
    media_type = part.headers.get(b"content-type", b"")
    upload = Upload(filename.decode(errors="replace"), media_type.decode(errors="replace"), part.content)
    if not upload.size:
        raise bad_request(f"`{FILE}` is empty. Send a recording.", FILE)
    return upload


def _text(part: _Part, name: str) -> str:
    try:
        return b"".join(part.content).decode()
    except UnicodeDecodeError:
        raise bad_request(f"`{name}` must be text in UTF-8. Only `{FILE}` may hold a recording.", name) from None

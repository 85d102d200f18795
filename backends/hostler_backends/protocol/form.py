"""A transcription's request as a form, and its encoding as multipart/form-data for a worker."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from .attachments import Parts

FILE = "file"  # The name of the field that holds the recording.

_EXTENSION = re.compile(r"\.[A-Za-z0-9]{1,8}\Z")
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,64}", re.ASCII)


class Upload(Struct, frozen=True):
    """A file in a form."""

    name: str  # The name and the type are the client's, and may be any text.
    media_type: str
    content: Parts

    @property
    def size(self) -> int:
        return sum(map(len, self.content))


class Form(Struct, frozen=True):
    """A form's text fields and its one file."""

    fields: Mapping[str, Sequence[str]]  # A field may be repeated. Each name is safe to put in a header.
    file: Upload

    def as_json(self) -> dict[str, Any]:
        """Returns the text fields. One that is repeated is a list."""
        return {name: values[0] if len(values) == 1 else values for name, values in self.fields.items()}


def encode_form(fields: Mapping[str, Any], file: Upload) -> tuple[str, Parts]:
    """Returns the content type and the body of a form. A field is a text or a list of them. The file is not copied."""
    # No client can know the boundary, so none can end a part early.
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\nContent-Disposition: form-data; name="
    head = []
    for name, value in fields.items():
        for text in [value] if isinstance(value, str) else value:
            head.append(f'{start}"{name}"\r\n\r\n{text}\r\n')
    head.append(f'{start}"{FILE}"; filename="{_plain_name(file)}"\r\nContent-Type: {_plain_type(file)}\r\n\r\n')
    parts = ["".join(head).encode(), *file.content, f"\r\n--{boundary}--\r\n".encode()]
    return f"multipart/form-data; boundary={boundary}", parts


def _plain_name(file: Upload) -> str:
    """Keeps only the extension, by which servers choose a decoder. Some write the file to the disk under its name."""
    extension = _EXTENSION.search(file.name)
    return f"audio{extension[0]}" if extension else "audio"


def _plain_type(file: Upload) -> str:
    media_type = _MEDIA_TYPE.match(file.media_type)
    return media_type[0] if media_type else "application/octet-stream"

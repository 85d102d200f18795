"""Builds a preview of a model that has not been downloaded, so that it can be described and shown to an engine.

A preview is a folder with the model's small files, and with *hollow* weights: sparse files that have the real size and
the real header, and take up no more disk than the header. Neither Hostler's readers nor an engine's dry run read more.
"""

from pathlib import Path

from huggingface_hub import hf_hub_url
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import hf_raise_for_status, http_stream_backoff

from . import gguf_header, safetensors
from .memory import MIB
from .source import Repo

# A header doesn't always state its length, so ever longer starts of a file are fetched until one holds it.
_HEADER_LENGTHS = (MIB // 4, 4 * MIB, 16 * MIB, 64 * MIB)
_TIMEOUT_SECONDS = 60


def fetch_whole(repo: Repo, name: str, size: int, folder: Path) -> Path:
    """Puts a copy of one of a repo's files in a folder."""
    path = _place(name, folder)
    path.write_bytes(_fetch_start(repo, name, size))
    return path


def fetch_hollow(repo: Repo, name: str, size: int, folder: Path) -> Path:
    """Puts a hollow copy of one of a repo's GGUF or safetensors files in a folder."""
    path = _place(name, folder)
    holds_header = gguf_header.holds_header if name.endswith(".gguf") else safetensors.holds_header
    for length in _HEADER_LENGTHS:
        path.write_bytes(_fetch_start(repo, name, min(length, size)))
        if length >= size or holds_header(path):
            break
    with path.open("ab") as file:
        file.truncate(size)
    return path


def _place(name: str, folder: Path) -> Path:
    # The name comes from the server. Taking only its last part keeps the file inside the folder.
    return folder / Path(name).name


def _fetch_start(repo: Repo, name: str, length: int) -> bytes:
    """The first bytes of a file. A mirror may ignore the range and send it all, so the reading stops by itself."""
    if not length:
        return b""  # A range can't be empty.
    headers = {**build_hf_headers(), "Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
    data = bytearray()
    with http_stream_backoff("GET", hf_hub_url(repo.id, name), headers=headers, timeout=_TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= length:
                break
    return bytes(data[:length])

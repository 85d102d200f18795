"""Bytes as they travel, for tests that need more control than an HTTP client gives."""

import json
import socket
from itertools import pairwise
from urllib.parse import urlsplit

from hypothesis import strategies as st

from support.harness import HELLO


def connect(hostler, data=b""):
    """Opens a connection to Hostler, and sends the data."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(hostler.url).port), timeout=30)
    connection.sendall(data)
    return connection


def request(**fields):
    """The bytes of a chat request."""
    body = json.dumps({"model": "m", "messages": HELLO, **fields}).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def cut(data, draw):
    """Splits the data at places that hypothesis draws."""
    places = sorted(draw(st.sets(st.integers(0, len(data)))) | {0, len(data)})
    return [data[start:end] for start, end in pairwise(places)]

"""Readers for flags, names, addresses, paths and API keys. A reader turns a `Value` into a setting, or fails."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from hostler_backends.engines.speculation import Drafter
from hostler_backends.models.info import Format, Task
from hostler_backends.models.source import Source, parse_source

from .document import Value, suggest

T = TypeVar("T")
Reader = Callable[[Value], T]

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_SPECULATE_WORDS = ("auto", "off", "ngram", "mtp")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_ADDRESS = re.compile(r"(?:http://)?(?:(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})/?")
_VISIBLE_ASCII = re.compile(r"[!-~]+")
# An API key such as ${env:KEY} or $MY_TOKEN, which was meant as a variable.
_MISTYPED_VARIABLE = re.compile(r"\$(?:\{(?!\w+\})|\w*(?:key|token|secret)$)", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    """A host and a port to listen on."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def for_clients(self) -> "Address":
        """The address at which a client on this machine reaches it."""
        return Address("localhost", self.port) if self.host in ("0.0.0.0", "::") else self

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parses HOST:PORT, or a port alone. It raises ValueError for anything else."""
        match = _ADDRESS.fullmatch(text)
        if match is None or int(match["port"]) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT. Write it like localhost:7420.")
        return cls(match["ipv6"] or match["host"] or "localhost", int(match["port"]))


def address(value: Value) -> Address:
    try:
        return Address.parse(value.text())
    except ValueError as error:
        value.fail(str(error))


def flag(value: Value) -> bool:
    text = value.text().lower()
    if text not in _TRUE + _FALSE:
        value.fail(f"{text!r} is neither true nor false.")
    return text in _TRUE


def one_of(allowed: Collection[str]) -> Reader[str]:
    """Returns a reader that takes one of these words, in any case."""
    return lambda value: _allowed_word(value, value.text(), allowed)


def _allowed_word(value: Value, word: str, allowed: Collection[str]) -> str:
    word = word.lower()
    if word not in allowed:
        value.fail(f"{word!r} is not a choice here. {suggest(word, allowed)}")
    return word


def kv_bits(value: Value) -> int:
    return int(_allowed_word(value, value.text(), ("4", "8", "16")))


def model_format(value: Value) -> Format:
    return Format(_allowed_word(value, value.text(), list(Format)))


def task(value: Value) -> Task:
    return Task(_allowed_word(value, value.text(), list(Task)))


def preference(value: Value) -> tuple[str, ...]:
    """Reads `prefer`: formats and places in their order, or `fastest`."""
    return tuple(_allowed_word(value, name, [*Format, "local", "remote", "fastest"]) for name in names(value))


def names(value: Value) -> tuple[str, ...]:
    """Reads a list of names, whose brackets may be left out."""
    texts = [item.text() for item in value.items()]
    if value.is_plain:
        texts = [name.strip() for name in texts[0].split(",") if name.strip()]
    return tuple(texts)


def hosts(value: Value) -> tuple[str, ...]:
    """Reads patterns for the Host header. A URL gives its host, and `.example` means `*.example`."""
    patterns = []
    for word in _host_words(value):
        _, host = _scheme_and_host(word)
        patterns.append(f"*{host}" if host.startswith(".") else host)
    return tuple(patterns)


def origins(value: Value) -> tuple[str, ...]:
    """Reads patterns for the Origin header, which has a scheme, but no path and no default port."""
    patterns = []
    for word in _host_words(value):
        scheme, host = _scheme_and_host(word)
        if scheme:
            patterns.append(_origin(scheme, host))
        elif word == "null" or word.startswith("*"):
            patterns.append(host)
        else:
            patterns += [_origin("http", host), _origin("https", host)]
    return tuple(patterns)


def _host_words(value: Value) -> list[str]:
    """Returns the hosts or origins of a value, which commas or spaces may separate."""
    words = " ".join(names(value)).replace(",", " ").split()
    if "-" in words:
        value.fail("mixes a value with a list. Begin each item on its own line.")
    return words


def _scheme_and_host(word: str) -> tuple[str, str]:
    """Returns a URL's scheme, which may be empty, and its host with any port."""
    scheme, _, rest = word.rpartition("://")
    return scheme, rest.partition("/")[0]


def _origin(scheme: str, host: str) -> str:
    default_port = _DEFAULT_PORTS.get(scheme.lower(), "")
    return f"{scheme}://{host.removesuffix(default_port)}"


def source(value: Value) -> Source:
    """Reads a model's file, folder or repo. A relative path starts at the config's folder."""
    return parse_source(value.text(), value.file.parent)


def speculate(value: Value) -> Drafter | Source | None:
    """Reads `speculate`: a drafter, a draft model's source, or None for `auto`."""
    text = value.text()
    word = text.lower()
    # A program that writes YAML may have taken a bare `off` for false.
    if word in _FALSE or word == "none":
        return Drafter.OFF
    if word in _SPECULATE_WORDS:
        return None if word == "auto" else Drafter(word)
    if not re.search(r"[./~]", text) and not os.path.lexists(value.file.parent / text):
        value.fail(f"{text!r} is neither a choice here nor a draft model's source. {suggest(word, _SPECULATE_WORDS)}")
    return source(value)


def folders(value: Value) -> tuple[Path, ...] | None:
    """Reads `discover`: the further folders to search, or None if discovery is off."""
    if not value.is_list:
        word = value.text().lower()
        if word in _TRUE:
            return ()
        if word in _FALSE or word == "none":
            return None
        if value.is_plain and re.search(r",\s*[~/]", word):
            value.fail("looks like several folders. Put [ ] around them, or quotes around one that has a comma.")
    paths = [os.path.expanduser(item.text()) for item in value.items()]  # noqa: PTH111
    return tuple((value.file.parent / path).absolute() for path in paths)


def key(value: Value) -> str:
    """Reads an API key. No error quotes it."""
    text = value.text()
    if _MISTYPED_VARIABLE.match(value.literal()):
        value.fail("would be the key itself, and easy to guess. Write a variable as ${NAME}.")
    if not _VISIBLE_ASCII.fullmatch(text):
        value.fail("a key can't hold spaces or characters beyond ASCII. Check how it was pasted.")
    return text


def url_path(value: Value) -> str:
    """Reads the path of a GET, which may have a query."""
    text = value.text()
    if not (text.startswith("/") and _VISIBLE_ASCII.fullmatch(text)):
        value.fail("is not a path on the program's port. Write it like /health, without a host or spaces.")
    return text


def url(value: Value) -> str:
    """Reads a server's URL. No error quotes it, because it may hold a password."""
    text = value.text()
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not _VISIBLE_ASCII.fullmatch(text):
        value.fail("is not an http or https URL. Write it like http://studio.local:8000.")
    if parts.username is not None or parts.query or parts.fragment:
        value.fail("a server's URL takes no user, password or query. Put its key in `api_key`.")
    return text.rstrip("/")

"""The HTTP client of the commands that talk to a running Hostler."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from ..config import ConfigError, Settings, load_settings
from . import CommandError, NotAllowed, Unreachable

_NOTICE_SECONDS = 8


class Remote:
    """A running Hostler.

    Its address is `--url`, or else the config's `listen`. Its key is $HOSTLER_API_KEY, or else the config's first
    that may administer. With `--url` the config is not read, so its keys are never sent to another address.
    """

    def __init__(self, arguments: Namespace) -> None:
        key = os.environ.get("HOSTLER_API_KEY", "").strip()
        url = arguments.url
        if url is None:
            settings = _connection_settings(arguments.config, with_keys=not key)
            url = str(settings.listen.for_clients)
            if not key and settings.api_keys:
                key = max(settings.api_keys, key=lambda each: settings.rights[each].is_admin)
        if "://" not in url:
            url = f"http://{url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self.key = key
        self._headers = {b"authorization": f"Bearer {key}".encode()} if key else {}

    def client(self, timeout: float | None) -> httpx.Client:
        """Makes a client that connects directly.

        The environment's proxy settings are meant for the internet, and would misroute a request for localhost.
        """
        transport = httpx.HTTPTransport(limits=httpx.Limits(max_connections=None))
        return httpx.Client(base_url=self.url, headers=self._headers, transport=transport, timeout=timeout)

    def call(self, method: str, path: str, body: object = None, timeout: float | None = 10) -> Any:
        """Sends one request and returns the reply's JSON. Any failure is raised as a `CommandError`."""
        try:
            with self.client(timeout) as client:
                reply = client.request(method, path, json=body)
            answer = reply.json()
            if reply.is_success:
                return answer
            if reply.status_code == 401:
                raise CommandError("It needs a key: set HOSTLER_API_KEY.")
            error = answer["error"]
            message = error if path.startswith("/api/") else error["message"]
            raise NotAllowed(message) if reply.status_code == 403 else CommandError(message)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unreachable(f"No Hostler answers at {self.url} ({error}). Start one, or give --url.") from None
        except (ValueError, KeyError, TypeError):
            raise CommandError(f"What answers at {self.url} is not Hostler. Give its address with --url.") from None

    def wait_for_status(self, condition: Callable[[Any], bool]) -> Any:
        """Returns the status once it meets a condition, or None if it doesn't within a few seconds."""
        deadline = time.monotonic() + _NOTICE_SECONDS
        while time.monotonic() < deadline:
            status = self.call("GET", "/hostler/status")
            if condition(status):
                return status
            time.sleep(0.1)
        return None

    def get_when_reachable(self, path: str) -> Any:
        """Sends a GET, and retries for as long as nothing answers. So `--watch` and `--follow` outlast a restart."""
        warned = False
        while True:
            try:
                return self.call("GET", path)
            except Unreachable:
                if not warned:
                    print("Hostler doesn't answer. Waiting for it.", file=sys.stderr)
                    warned = True
                time.sleep(1)


def _connection_settings(file: Path | None, with_keys: bool) -> Settings:
    """Reads only the config's address and keys, because a Hostler goes on running if the rest has become invalid."""
    wanted = ("listen", "api_keys") if with_keys else ("listen",)
    try:
        return load_settings(file, only=wanted)
    except ConfigError as error:
        raise CommandError(f"{error} Or give --url, and any key as HOSTLER_API_KEY.") from None

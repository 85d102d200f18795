"""Chromium, for the tests of the live page."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from . import real

_PLACES = ("chromium", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=20_000)


@contextmanager
def new_page():
    """Yields an empty page, and fails afterwards if a script threw or broke the content security policy."""
    program = next(filter(None, map(shutil.which, _PLACES)), None) or real.lacking("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_QUIET) as browser:
        page = browser.new_page()
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
        assert faults == []

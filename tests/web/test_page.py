"""The live page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import new_page

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    with new_page() as page:
        yield page


def test_models_are_loaded_compared_and_unloaded_by_keyboard_and_all_text_stays_text(lab, page):
    variants = [
        lab.scripted(words=[MARKUP, f" from {kind}"], says=MARKUP, gap=0.01).variant(format=kind, memory="1GiB")
        for kind in ("mlx", "gguf")
    ]
    hostler = lab.hostler(memory="4GiB", models={MARKUP: {"variants": variants}})
    assert "default-src 'none'" in page.goto(f"{hostler.url}/ui").headers["content-security-policy"]
    expect(page.locator("#workers")).to_contain_text("Nothing is loaded")
    page.get_by_role("button", name=f"Load {MARKUP}:mlx", exact=True).press("Enter")
    expect(page.locator("#memory-words")).to_contain_text("1.0 GiB of 4.0 GiB")
    expect(page.get_by_role("button", name=f"Unload {MARKUP}:mlx")).to_be_focused()

    page.get_by_label("Prompt", exact=True).fill("Hello")
    page.keyboard.press("Enter")
    expect(page.locator("#replies > div")).to_contain_text([f"{MARKUP} from mlx", f"{MARKUP} from gguf"])
    expect(page.locator("#requests .entry").filter(has_text="gguf")).to_contain_text(
        re.compile("only worker.*load .*decode ")
    )
    expect(page.locator("#speed circle")).to_have_count(2)
    expect(page.locator("#logs")).to_contain_text(f"-mlx-0 {MARKUP}")
    expect(page.locator("main img")).to_have_count(0)

    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator("#speed circle")).to_have_count(2)
    page.get_by_role("button", name=f"Unload {MARKUP}:mlx").click()
    expect(page.locator("#memory-bar div")).to_have_count(1)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360


def test_it_asks_for_the_key_and_says_when_hostler_is_gone(lab, page):
    hostler = lab.hostler(api_keys=["sesame"])
    page.goto(f"{hostler.url}/ui")
    for key, outcome in (("wrong", "That key was refused"), ("sesame", "No models yet")):
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    hostler.process.terminate()
    expect(page.get_by_role("status")).to_have_text("Disconnected")

"""The live page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import new_page
from support.harness import TIMED_GAP, text_of, wait_until

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 360, "height": 700}


@pytest.fixture
def page():
    with new_page() as page:
        yield page


def go_to(page, view):
    link = page.get_by_role("link", name=view)
    link.click()
    # The view opens in a later event than the click.
    expect(link).to_have_attribute("aria-current", "page")


def send(page, text="Hello"):
    expect(page.locator("#model option").first).to_be_attached()
    page.get_by_label("Prompt", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_models_are_loaded_compared_and_unloaded_by_keyboard_and_all_text_stays_text(lab, page):
    variants = [
        lab.scripted(words=[MARKUP, f" from {kind}"], says=MARKUP, gap=TIMED_GAP).variant(format=kind, memory="1GiB")
        for kind in ("mlx", "gguf")
    ]
    hostler = lab.hostler(memory="4GiB", models={MARKUP: {"variants": variants}})
    assert "default-src 'none'" in page.goto(f"{hostler.url}/ui").headers["content-security-policy"]
    expect(page.locator("#workers")).to_contain_text("Nothing is loaded")
    go_to(page, "Models")
    page.get_by_role("button", name=f"Load {MARKUP}:mlx", exact=True).press("Enter")
    expect(page.get_by_role("button", name=f"Unload {MARKUP}:mlx")).to_be_focused()

    go_to(page, "Chat")
    send(page)
    expect(page.locator("#replies > div")).to_contain_text([f"{MARKUP} from mlx", f"{MARKUP} from gguf"])
    go_to(page, "History")
    expect(page.locator("#requests details").filter(has_text="gguf")).to_contain_text(
        re.compile("load .*decode .*only worker")
    )
    go_to(page, "Logs")
    expect(page.locator("#logs")).to_contain_text(f"-mlx-0 {MARKUP}")
    go_to(page, "Now")
    expect(page.locator("#memory-words")).to_contain_text("2.0 GiB of 4.0 GiB")
    expect(page.locator("#speed circle")).to_have_count(2)
    expect(page.locator("main img")).to_have_count(0)

    page.set_viewport_size(PHONE)
    for view in ("Now", "History", "Chat", "Logs", "Models"):
        go_to(page, view)
        assert page.evaluate("() => document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_role("button", name=f"Unload {MARKUP}:mlx").click()
    go_to(page, "Now")
    expect(page.locator("#memory-bar div")).to_have_count(1)


def test_it_asks_for_the_key_and_says_when_hostler_is_gone(lab, page):
    hostler = lab.hostler(api_keys=["sesame"])
    page.goto(f"{hostler.url}/ui")
    for key, outcome in (("wrong", "That key was refused"), ("sesame", "No models yet")):
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    hostler.process.terminate()
    expect(page.get_by_role("status")).to_have_text("Disconnected")


def test_a_key_that_may_not_administer_can_chat_and_sees_only_its_own(lab, page):
    worker = lab.scripted().variant()
    keys = ["sesame", {"name": "guest", "key": "guests-key", "models": "m"}]
    hostler = lab.hostler(api_keys=keys, models={"m": worker, "private": worker})
    hostler.chat("private")
    page.goto(f"{hostler.url}/ui#/chat")
    page.locator("#key").fill("guests-key")
    page.keyboard.press("Enter")
    send(page)
    expect(page.locator("#replies")).to_contain_text("one two three")
    expect(page.get_by_role("link")).to_have_text(["Now", "History", "Chat"])
    go_to(page, "History")
    expect(page.locator("#requests summary")).to_contain_text(["guest"])
    assert "private" not in page.content()


def test_without_models_it_names_the_cause_and_notices_a_new_one(lab, page):
    folder = lab.new_folder()
    folder.mkdir()
    hostler = lab.hostler(discover=[str(folder)])
    page.goto(f"{hostler.url}/ui")
    expect(page.get_by_text("hostler pull")).to_be_visible()
    (folder / "broken.gguf").write_bytes(b"GGUF" + bytes(9))
    expect(page.locator("#causes")).to_contain_text("broken.gguf")
    expect(page.get_by_text("hostler pull")).to_be_hidden()

    server = lab.scripted()
    hostler.reconfigure(servers={"box": {"url": server.url, "refresh": "100ms"}})
    expect(page.locator("#causes")).to_contain_text("The server box")
    server.run()
    expect(page.locator("#welcome")).to_be_hidden()


def test_a_comparison_has_its_labels_from_the_start_and_the_servers_figures_after_a_stop(lab, page):
    quick = lab.scripted(gate="never", gate_after=2).variant(format="mlx", preload=True)
    slow = lab.scripted(gate="never").run()
    variants = [quick, {"server": "box", "format": "gguf"}]
    hostler = lab.hostler(servers={"box": slow.url}, models={"m": {"variants": variants}})
    hostler.ready(2)
    page.goto(f"{hostler.url}/ui#/chat")
    send(page)
    cards = page.locator("#replies > div")
    expect(cards).to_contain_text(["m:mlxone two", "m:gguf"])
    page.get_by_role("button", name="Stop").click()
    (record,) = wait_until(lambda: hostler.requests(search="m:mlx"))
    milliseconds = int(record["ttft_seconds"] * 1000 + 0.5)
    expect(cards.first).to_contain_text(f"Stopped · first token in {milliseconds} ms")


def test_the_chosen_model_stays_chosen_when_its_server_goes_down(lab, page):
    server = lab.scripted(models=["far"]).run()
    other = lab.scripted()
    hostler = lab.hostler(servers={"box": {"url": server.url, "refresh": "100ms"}}, models={"a": other.variant()})
    wait_until(lambda: "far" in hostler.model_names())
    page.goto(f"{hostler.url}/ui#/chat")
    page.locator("#model").select_option("far")
    server.process.kill()
    wait_until(lambda: "far" not in hostler.model_names())
    go_to(page, "Now")
    go_to(page, "Chat")
    expect(page.locator("#model option:checked")).to_have_text("far (unavailable)")
    send(page)
    expect(page.locator("#replies .error")).to_contain_text("box")
    assert other.seen("start") == []


def test_the_second_of_two_like_variants_is_the_one_that_loads_and_a_failure_can_be_closed(lab, page):
    worker = lab.scripted()
    twins = [worker.variant(env={"WHICH": which}) for which in ("first", "second")]
    broken = lab.scripted(fail_at_start="line\n" * 40).variant()
    hostler = lab.hostler(models={"m": {"variants": twins}, "broken": broken})
    page.set_viewport_size(PHONE)
    page.goto(f"{hostler.url}/ui#/models")
    page.get_by_role("button", name="Load m, variant 2").click()
    expect(page.locator("#models .key")).to_have_text(["not loaded", "ready", "not loaded"])
    assert [start["env"]["WHICH"] for start in worker.seen("start")] == ["second"]

    page.get_by_role("button", name="Load broken").click()
    expect(page.locator("#notice")).to_contain_text("can't start")
    assert page.locator("#notice").bounding_box()["height"] < PHONE["height"] / 3
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#notice")).to_be_hidden()


def test_it_says_what_a_request_waits_for_why_a_model_was_swapped_and_what_each_try_did(lab, page, later):
    worker = lab.scripted()
    models = {name: worker.variant(memory="3GiB", continues=True) for name in ("m", "other")}
    hostler = lab.hostler(memory="4GiB", swap_after="never", models=models)
    first = later(hostler.chat, stream=True, script={"gate": "go", "gate_after": 1, "break_after": 2, "once": "a"})
    wait_until(lambda: worker.seen("request"))
    second = later(hostler.chat, "other")
    page.goto(f"{hostler.url}/ui")
    expect(page.locator("#running .entry")).to_contain_text(
        ["writing", "3.0 GiB of memory, which is held by m-other-0"]
    )
    worker.open("go")
    assert text_of(first.result()) == text_of(second.result())
    for name in models:
        hostler.chat(name)
    expect(page.locator("#swaps")).to_contain_text("makes room for other, which needs 3.0 GiB with 1.0 GiB free")

    hostler.chat("no-such-model")
    go_to(page, "History")
    expect(page.locator("#requests summary").first).to_contain_text("There is no model 'no-such-model'")
    page.locator("#requests summary").filter(has_text="2 tries").click()
    expect(page.locator("details[open] .try")).to_contain_text(["worker_failed", "resumed"])


def test_among_60_models_and_200_requests_anything_can_be_found(lab, page):
    names = [f"model-{number:02}" for number in range(60)]
    hostler = lab.hostler(servers={"box": lab.scripted(models=names, quiet=True).run().url})
    for number in range(200):
        hostler.chat(names[0] if number == 0 else names[1 + number % 59])
    page.set_viewport_size(PHONE)
    page.goto(f"{hostler.url}/ui")
    expect(page.locator("#ttft-legend li")).to_have_count(6)
    go_to(page, "History")
    expect(page.locator("#requests details")).to_have_count(30)
    page.get_by_role("button", name="Show older requests").click()
    expect(page.locator("#requests details")).to_have_count(60)
    page.get_by_label("Search the history").fill("MODEL-00")
    expect(page.locator("#requests summary")).to_contain_text(["model-00"])
    expect(page.locator("#requests details")).to_have_count(1)
    go_to(page, "Models")
    page.get_by_label("Search the models").fill("box 42")
    expect(page.locator("#models b")).to_have_text(["model-42"])
    go_to(page, "Chat")
    for _ in ("Logs", "Prompt"):
        page.keyboard.press("Tab")
    expect(page.locator("#prompt")).to_be_focused()


def test_the_log_stays_still_while_it_is_read_and_no_worker_pushes_out_anothers_lines(lab, page):
    models = {
        "m": lab.scripted(says="the quiet one").variant(),
        "chatty": lab.scripted(says="noise\n" * 2000).variant(),
    }
    hostler = lab.hostler(models=models)
    hostler.chat()
    page.goto(f"{hostler.url}/ui#/logs")
    line = page.locator("#logs div").filter(has_text="the quiet one")
    line.select_text()
    place = line.bounding_box()
    hostler.chat("chatty")
    expect(page.locator("#logs")).to_contain_text("model=chatty")
    assert "the quiet one" in page.evaluate("() => String(getSelection())")
    assert line.bounding_box() == place
    page.reload()
    expect(line).to_have_count(1)

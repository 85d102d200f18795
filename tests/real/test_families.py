"""Each family that people run, as a miniature on each real engine. The table in docs/families.md says what to expect.

One Hostler for each engine finds the miniatures on the disk. Starting workers is what takes the time, so all of a
family's checks run in a row on as few as possible, and two families are checked at once.

Restoring a saved cache takes one more start, which is slow on MLX. So there it is checked on one family of each kind,
and on all of them with ALL_FAMILIES=1.
"""

import json
import os
import random
import re
import signal
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import real
from support.families import FAMILIES
from support.harness import text_of, wait_until
from support.miniatures import WINDOW

pytestmark = pytest.mark.engines

PAGE = Path(__file__).parents[2] / "docs/families.md"
REPLY_TOKENS = 12
ONE_OF_EACH_KIND = ("Llama-3.1-8B", "Qwen3.5-35B-A3B", "gemma-4-31B", "GLM-4.7-Flash")
RESTORED_ON_MLX = FAMILIES if os.environ.get("ALL_FAMILIES") else ONE_OF_EACH_KIND
NO_REWINDING_ONCE_RESTORED = {"no rewinding", "no rewinding once restored"}


def read_table():
    """The page's table of families, as each family's cells by their headings."""
    table = re.search(r"^\| family \|.*?\n\n", PAGE.read_text(), re.MULTILINE | re.DOTALL)[0]
    headings, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()]
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def said(role, seed, tokens):
    """A message of random characters, each of which is one token."""
    return {"role": role, "content": "".join(random.Random(seed).choices(string.ascii_uppercase, k=tokens))}


# Each conversation begins in its own way, so that none is served from another's cache. Of the three neighbours, one
# stays inside a sliding window, one leaves it during its reply, and one has left it before.
FIRST_TURN = [said("system", 0, 20), said("user", 1, WINDOW)]
SECOND_TURN = [*FIRST_TURN, said("assistant", 2, 10), said("user", 3, 10)]
NEIGHBOURS = [[said("user", 4, 10)], [said("user", 5, WINDOW - 30)], [said("user", 6, WINDOW + 10)]]
INTERRUPTED = [said("user", 7, WINDOW - 30)]
GREETING = [said("user", 8, 1)]
PAST_THE_RING = 1200  # More tokens than llama-server keeps for the sliding windows of four slots and a batch.
NEARLY_ALL = 0.9  # An engine reads the last few tokens of a cached prompt again.


@dataclass
class Reply:
    text: str
    prompt_tokens: int
    cached_tokens: int


class Served:
    """One family in one Hostler."""

    def __init__(self, hostler, engine, family):
        self.hostler = hostler
        self.engine = engine
        self.name = family.lower()
        self.kinds = FAMILIES[family].kinds()
        self.limits = read_table()[family][engine].split(", ")

    def ask(self, messages, max_tokens=REPLY_TOKENS):
        """The greedy reply to these messages."""
        response = self.hostler.chat(self.name, messages=messages, temperature=0, max_tokens=max_tokens)
        text = text_of(response)
        usage = response.json()["usage"]
        return Reply(text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])

    def stream(self, messages, max_tokens):
        """Yields the pieces of a greedy reply's text."""
        with self.hostler.stream(self.name, messages=messages, temperature=0, max_tokens=max_tokens) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    assert "error" not in event
                    if piece := event["choices"][0]["delta"].get("content"):
                        yield piece

    def expect(self, works, unless):
        """Asserts that something works exactly if the table states none of these limits. Older builds are excused."""
        if not real.is_older_build(self.engine):
            assert works == unless.isdisjoint(self.limits)

    def workers(self):
        return [worker for worker in self.hostler.workers("ready") if worker["model"] == self.name]

    def was_resumed(self):
        """Whether Hostler has a record of a request for this family that was resumed."""
        records = self.hostler.requests(model=self.name)
        return any(sum(attempt["resumes"] for attempt in record["attempts"]) == 1 for record in records)

    def unload(self):
        assert self.hostler.http.post("/hostler/unload", json={"model": self.name}).status_code == 200


def check_family(hostler, engine, family):
    served = Served(hostler, engine, family)
    assert served.name in hostler.model_names()
    real.load_miniature(hostler, served.name, engine)

    cold_turn = served.ask(SECOND_TURN)
    cold_neighbours = [served.ask(messages) for messages in NEIGHBOURS]
    assert [worker["engine"] for worker in served.workers()] == [engine]
    assert cold_turn.cached_tokens == 0
    texts = [reply.text for reply in (cold_turn, *cold_neighbours)]
    assert {len(text) for text in texts} == {REPLY_TOKENS}
    assert len(set(texts)) == len(texts)  # Replies that were alike would prove nothing.

    check_resume(served)  # It leaves a new worker, which has none of the cold replies in its cache.
    check_batch(served, cold_neighbours)
    check_continuing(served, cold_neighbours[-1])
    check_next_turn(served, cold_turn)
    if engine != "mlx-lm" or family in RESTORED_ON_MLX:
        check_restored(served, cold_turn)
    if NO_REWINDING_ONCE_RESTORED.intersection(served.limits):
        check_continuing(served, cold_neighbours[-1], restarts=True)
    served.unload()


def check_resume(served):
    """A reply whose worker is killed is the same as an unbroken one."""
    shortest = 32 if served.engine == "mlx-lm" else 128
    # A miniature may finish before the signal arrives. Then a longer reply is tried.
    for max_tokens in (shortest, 2 * shortest, 3 * shortest, 16 * shortest):
        (worker,) = served.workers()
        pieces = served.stream(INTERRUPTED, max_tokens)
        text = next(pieces)
        os.kill(worker["pid"], signal.SIGKILL)
        text += "".join(pieces)
        assert text == served.ask(INTERRUPTED, max_tokens).text
        if served.was_resumed():
            return
    pytest.fail("No reply was resumed.")


def check_batch(served, cold_neighbours):
    """Requests that come together get the replies that they get alone, and don't wait for an endless one to end."""
    (worker,) = served.workers()
    batches = worker["parallel"] > 1
    served.expect(batches, unless={"one at a time"})
    with closing(served.stream(GREETING, None if batches else REPLY_TOKENS)) as endless, ThreadPoolExecutor() as pool:
        next(endless)
        replies = list(pool.map(served.ask, NEIGHBOURS))
        assert [reply.text for reply in replies] == [reply.text for reply in cold_neighbours]
        wait_until(lambda: served.workers()[0]["in_flight"] == (1 if batches else 0))


def check_continuing(served, cold, restarts=False):
    """A prompt that only extends what is cached reuses it, whatever the engine and the family."""
    begun = served.ask(NEIGHBOURS[-1], REPLY_TOKENS // 2)
    if restarts:
        served.unload()
    rest = served.ask([*NEIGHBOURS[-1], {"role": "assistant", "content": begun.text}], REPLY_TOKENS // 2)
    assert begun.text + rest.text == cold.text
    assert rest.cached_tokens >= NEARLY_ALL * begun.prompt_tokens


def check_next_turn(served, cold):
    """The template drops the last turn's think block, so the engine must go back in its cache."""
    has_ring = served.engine == "llama-server" and "sliding window" in served.kinds
    first = served.ask(FIRST_TURN, PAST_THE_RING if has_ring else REPLY_TOKENS)
    second = served.ask(SECOND_TURN)
    assert second.text == cold.text
    reuses = second.cached_tokens >= NEARLY_ALL * first.prompt_tokens
    served.expect(reuses, unless={"no rewinding"})


def check_restored(served, cold):
    """The last turn is asked again of a new worker, which must go back in the cache that the last one saved."""
    served.unload()
    again = served.ask(SECOND_TURN)
    assert again.text == cold.text
    reuses = again.cached_tokens >= NEARLY_ALL * again.prompt_tokens
    served.expect(reuses, unless=NO_REWINDING_ONCE_RESTORED)


@pytest.fixture(scope="module", params=real.CHAT_ENGINES)
def checks(request, shared_lab):
    """For one engine, the future of each selected family's checks."""
    engine = request.param
    folder = Path(real.miniature("Llama-3.1-8B", engine)).parent
    defaults = {"engine": engine, "context": 32768, "args": real.IN_FLOAT32[engine] + real.ON_ONE_THREAD[engine]}
    hostler = shared_lab.hostler(discover=[str(folder)], defaults=defaults)

    selected = [item.callspec.params for item in request.session.items if item.originalname == test_family.__name__]
    families = [params["family"] for params in selected if params["checks"] == engine]
    pool = ThreadPoolExecutor(2)
    yield {family: pool.submit(check_family, hostler, engine, family) for family in families}
    pool.shutdown(wait=False, cancel_futures=True)
    hostler.process.terminate()


@pytest.mark.parametrize("family", FAMILIES)
def test_family(checks, family):
    checks[family].result()


def test_the_table_has_every_family_with_its_kinds_of_layer():
    assert {family: row["layers"] for family, row in read_table().items()} == {
        name: ", ".join(family.kinds()) for name, family in FAMILIES.items()
    }

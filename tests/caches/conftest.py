from types import SimpleNamespace

import pytest

from hostler.caches import PromptCache, SavedCaches, SlotSaver
from hostler.speeds import Speed
from hostler.upstream.activity import Activity
from hostler_backends.engines.cache_layout import CacheLayout


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    """An engine that only takes notes, and whose files have a byte for each token that they are reserved for.

    Its `start` gives a new worker's cache, and `asked` lists what workers were asked to do with their slots.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    engine = SimpleNamespace(saved=SavedCaches(), asked=[], speed=Speed(), counted_tokens=None)
    engine.saved.set_limit(2**20)
    sizes = []

    async def ask(path, body):
        engine.asked.append(path.removeprefix("/slots/").replace("?action=", " "))
        if path.endswith("save"):
            (tmp_path / body["filename"]).write_bytes(bytes(sizes[-1]))
        return {"n_saved": 1}

    async def count_tokens(request, context):
        return engine.counted_tokens

    def saved_bytes(tokens):
        sizes.append(tokens)
        return tokens

    def start(slots=3, pool_tokens=10**6, **layout):
        client = SimpleNamespace(ask=ask)
        upstream = SimpleNamespace(name="w", client=client, activity=Activity(engine.speed), count_tokens=count_tokens)
        layout = CacheLayout(slots, can_save=True, pool_tokens=pool_tokens, **layout)
        adapter = SimpleNamespace(saved_bytes=saved_bytes)
        return PromptCache(SlotSaver(engine.saved, adapter, layout, upstream, tmp_path, "key"))

    engine.start = start
    yield engine
    await engine.saved.settle()

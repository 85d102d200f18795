"""The folder of saved caches, and its limits."""

import shutil
from unittest.mock import Mock

import pytest

from hostler.caches import PromptFingerprint, Store
from hostler.caches.store import VERSION, Entry
from support.harness import wait_until


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Store(limit=250)


def test_the_least_recently_used_go_when_the_cap_is_passed(store):
    def save(tokens):
        store.file(name := store.reserve("key", 100)).write_bytes(bytes(100))
        store.commit(Entry(VERSION, name, PromptFingerprint(), tokens, tokens), replaced=[], used=tokens)

    save(1)
    save(2)
    wait_until(
        lambda: (
            store.is_intact(next(e for e in store.entries("key") if e.tokens == 1).name)
            and store.entries("key")[0].tokens == 2
        )
    )
    save(3)
    assert sorted(entry.tokens for entry in store.entries("key")) == [1, 3]


def test_nothing_is_saved_that_would_pass_the_cap_or_fill_the_disk(store, monkeypatch):
    with pytest.raises(OSError, match="saved_caches"):
        store.reserve("key", 251)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Mock(free=2**30))
    with pytest.raises(OSError, match="of the disk"):
        store.reserve("key", 1)

"""Fixtures for the tests that search a disk."""

import os

import pytest


@pytest.fixture
def home(lab, monkeypatch):
    """An empty home folder, in which this process looks for the other programs' stores."""
    for name in os.environ.keys() - lab.env.keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(lab.home))
    monkeypatch.setenv("OLLAMA_MODELS", str(lab.home / ".ollama/models"))  # hides a system-wide store
    return lab.home

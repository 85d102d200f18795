"""The pool of tokens that an MLX worker's requests share, on miniatures."""

import io
import random
from types import SimpleNamespace

import pytest

from support import real
from support.harness import text_of

pytestmark = pytest.mark.engines

FULL = "Llama-3.1-8B"
SLIDING = "gemma-3-4b"
HYBRID = "Qwen3.5-27B"
HYBRID_WITHOUT_ROPE = "Nemotron-3-Nano-30B-A3B"


@pytest.fixture(scope="module")
def mlx():
    """MLX and our code on it, which can be imported only where it is installed."""
    real.need("mlx-lm")
    import mlx.core as mx
    from mlx_lm.utils import load_model

    from hostler_backends.workers import mlx_layers, mlx_pool

    def pool(family, tokens):
        model, _ = load_model(real.MODELS / real.miniature(family, "mlx-lm"))
        kept = SimpleNamespace(running_bytes=[], caches=[])
        kept.make_room = kept.running_bytes.append
        kept.keep = lambda turn, tokens, cache: kept.caches.append(tokens)
        limits = mlx_pool.PoolLimits(tokens, requests=4, step_size=64, shared_step_size=16)
        return mlx_pool.TokenPool(model, limits, kept), kept

    return SimpleNamespace(core=mx, pool=pool, layers=mlx_layers)


def prompt_of(length):
    return random.Random(length).choices(range(40, 120), k=length)


def add(pool, prompt, max_tokens):
    from mlx_lm.generate import StopSequences

    from hostler_backends.workers.mlx_slots import Turn

    options = {"samplers": [None], "logits_processors": [[]], "stop_sequences": [StopSequences()]}
    (uid,) = pool.insert_segments(
        [[list(prompt)]], caches=[Turn()], all_tokens=[[]], max_tokens=[max_tokens], **options
    )
    return uid


def run(pool, requests, watch=lambda tokens: None):
    """Admits (prompt, max_tokens) pairs as the pool has room for them, and returns their replies."""
    waiting = list(requests)
    replies = {}
    unfinished = len(requests)
    while unfinished:
        while waiting and pool.has_room(len(waiting[0][0])):
            replies[add(pool, *waiting.pop(0))] = []
        _, tokens = pool.next()
        watch(tokens)
        for token in tokens:
            replies[token.uid].append(token.token)
            unfinished -= token.finish_reason is not None
    return list(replies.values())


@pytest.mark.parametrize("family", [FULL, SLIDING, HYBRID])
def test_requests_that_are_joined_split_and_paused_get_the_replies_that_they_would_get_alone(mlx, family):
    requests = [(prompt_of(10), 70), (prompt_of(30), 50), (prompt_of(140), 40), (prompt_of(5), 60), (prompt_of(90), 8)]
    pool, _ = mlx.pool(family, tokens=260)
    decoding = []
    together = run(pool, requests, lambda tokens: decoding.append(len(tokens)))
    assert together == [run(pool, [request])[0] for request in requests]
    # All four ran at once, and then the pool overflowed and only the oldest went on.
    assert 1 in decoding[decoding.index(4) :][:40]


def test_a_long_request_beside_short_ones_does_not_have_them_padded_to_its_length(mlx):
    pool, kept = mlx.pool(FULL, tokens=2048)
    run(pool, [(prompt_of(1500), 4)])
    alone = max(kept.running_bytes)
    decoding = []
    requests = [(prompt_of(1500), 8), *[(prompt_of(length), 150) for length in (5, 6, 7)]]
    run(pool, requests, lambda tokens: decoding.append(len(tokens)))
    assert 4 in decoding
    assert max(kept.running_bytes) < 1.6 * alone


def test_a_removed_request_leaves_its_cache_and_the_others_go_on(mlx):
    pool, kept = mlx.pool(HYBRID, tokens=512)
    (expected,) = run(pool, [(prompt_of(20), 12)])
    kept.caches.clear()
    staying, leaving = (add(pool, prompt_of(length), 12) for length in (20, 8))
    tokens = [token for _ in range(8) for token in pool.next()[1]]
    unread = add(pool, prompt_of(9), 12)
    pool.remove([leaving, leaving, unread])
    tokens += [token for _ in range(12) for token in pool.next()[1]]
    assert [token.token for token in tokens if token.uid == staying] == expected
    assert [cached[:8] for cached in kept.caches] == [prompt_of(8), prompt_of(20)[:8]]
    assert pool.has_room(10**6)


@pytest.mark.parametrize("family", [HYBRID, HYBRID_WITHOUT_ROPE, SLIDING])
def test_decoding_leaves_no_chain_of_unevaluated_nodes(mlx, family):
    pool, _ = mlx.pool(family, tokens=512)
    add(pool, prompt_of(8), 100)

    def nodes_after(steps):
        for _ in range(steps):
            pool.next()
        (batch,) = pool._decoding
        graph = io.StringIO()
        mlx.core.export_to_dot(graph, *mlx.layers.arrays_in([layer.state for layer in batch.prompt_cache]))
        return graph.getvalue().count("shape=rectangle")

    assert nodes_after(10) == nodes_after(40)


def test_a_worker_wires_no_more_than_its_limit_wherever_mlx_lm_asks(mlx, monkeypatch):
    from mlx_lm.utils import maybe_set_recommended_wired_limit

    from hostler_backends.workers import mlx_memory

    wired = []
    monkeypatch.setattr(mlx.core, "device_info", lambda: {"max_recommended_working_set_size": 2**35})
    monkeypatch.setattr(mlx.core, "set_wired_limit", wired.append)
    mlx_memory._cap_wiring(2**30)
    maybe_set_recommended_wired_limit()
    assert wired == [2**30]


def test_through_hostler_requests_that_outgrow_the_pool_together_all_finish(lab, later):
    hostler = lab.hostler(models={"m": real.miniature_variant(HYBRID, "mlx-lm", context=256)})

    def complete(letter):
        body = {"model": "m", "prompt": letter * 100, "max_tokens": 60, "temperature": 0}
        return hostler.http.post("/v1/completions", json=body).json()

    replies = [reply.result() for reply in [later(complete, letter) for letter in "abcd"]]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [60] * 4
    assert replies[2]["choices"][0]["text"] == complete("c")["choices"][0]["text"]
    assert text_of(hostler.chat(max_tokens=2, temperature=0))
    assert (hostler.workers()[0]["parallel"], hostler.metric("worker_starts_total")) == (4, 1)

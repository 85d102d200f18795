"""The memory budget, with real models."""

import pytest

from support import real

pytestmark = pytest.mark.engines


def test_a_real_chat_model_and_a_real_embedding_model_do_not_evict_each_other(lab):
    models = {"m": real.chat_variant("llama-server"), "e": real.model(real.EMBEDDER)}
    hostler = lab.hostler(memory="650MiB", models=models)
    for _ in range(2):
        assert hostler.chat(max_tokens=1).status_code == 200
        assert hostler.http.post("/v1/embeddings", json={"model": "e", "input": "x"}).status_code == 200
    assert hostler.metric("worker_starts_total") == 2
    assert 512 <= hostler.workers()[0]["context"] < 8192


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python", "mlx-lm"])
def test_kv_bits_on_each_engine(lab, engine):
    hostler = lab.hostler(
        models={str(bits): real.chat_variant(engine, context=256, kv_bits=bits) for bits in (16, 8, 4)}
    )

    def counted(name):
        body = {"model": name, "prompt": "1, 2, 3, 4,", "max_tokens": 3, "temperature": 0}
        return hostler.http.post("/v1/completions", json=body).json()

    assert counted("8")["choices"][0]["text"].strip() == "5,"
    assert counted("4")["usage"]["completion_tokens"] >= 1
    estimates = [model["variants"][0]["memory_bytes"] for model in hostler.status()["models"]]
    assert estimates[0] > estimates[1] > estimates[2]

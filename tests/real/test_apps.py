"""What editors and RAG apps ask of real engines."""

import base64
import math
from array import array

import pytest

from support import parrot, real
from support.harness import HELLO, text_of

pytestmark = pytest.mark.engines

LONG = "The horse ran over the river. " * 100


def post(hostler, path, **fields):
    return hostler.http.post(path, json={"model": "m", **fields})


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
def test_an_editors_routes(lab, engine):
    coder = real.parrot_variant(engine, args=real.ON_ONE_THREAD[engine], system="Be brief.")
    coder["source"] = real.model("parrot-coder-fp32" if engine == "mlx-lm" else "parrot-coder-Q8_0.gguf")
    hostler = lab.hostler(models={"m": coder})
    prompt = post(hostler, "/apply-template", messages=HELLO).json()["prompt"]
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    tokens = post(hostler, "/tokenize", content=prompt).json()["tokens"]
    assert post(hostler, "/chat/completions", messages=HELLO).json()["usage"]["prompt_tokens"] == len(tokens)
    assert post(hostler, "/detokenize", tokens=tokens).json()["content"] == prompt
    pieces = post(hostler, "/tokenize", content="a\xe9", with_pieces=True).json()["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]
    unknown = post(hostler, "/detokenize", tokens=[10**6])
    assert unknown.status_code == 400
    assert "takes token ids from 0 to" in unknown.text

    # The parrot writes its answer from "One" on only after the marker for the middle.
    filled = post(hostler, "/completions", prompt="ab", suffix="cde", temperature=0).json()
    assert (filled["choices"][0]["text"], filled["usage"]["prompt_tokens"]) == (parrot.ANSWER, 8)
    fields = {"input_prefix": "a", "prompt": "b", "input_suffix": "", "samplers": ["infill"], "temperature": 0}
    filled = post(hostler, "/infill", **fields, input_extra=[{"filename": "f", "text": "x"}]).json()
    spelled = post(hostler, "/tokenize", content="x\n\n<|fim_prefix|>ab<|fim_suffix|><|fim_middle|>").json()["tokens"]
    assert (filled["content"], filled["stop_type"], filled["tokens_evaluated"]) == (parrot.ANSWER, "eos", len(spelled))
    assert post(hostler, "/infill", **fields, n_predict=0).json()["content"] == ""
    ollama = post(hostler, "/api/generate", prompt="a", suffix="b", stream=False, options={"temperature": 0})
    assert ollama.json()["response"] == parrot.ANSWER
    assert not hostler.metric("worker_failures_total")


def test_refusals_and_warnings_name_what_is_at_fault(lab):
    plain = real.chat_variant("llama-server", context=512, args=["--temp", "0.2"])
    hostler = lab.hostler(models={"m": plain, "mlx": real.parrot_variant("mlx-lm")})
    hostler.logs("Write `request: {temperature: 0.2}` on the model")
    assert "no tokens to fill in" in post(hostler, "/v1/completions", prompt="a", suffix="b").text
    error = hostler.chat("mlx", mirostat=2).json()["error"]
    assert (error["param"], "typical_p" in error["message"]) == ("mirostat", False)


def test_ollamas_chat_loses_its_oldest_turns_instead_of_failing(lab):
    hostler = lab.hostler(models={"m": real.parrot_variant("llama-server", context=1024)})
    turn = [{"role": "user", "content": "x" * 100}, {"role": "assistant", "content": "y" * 20}]
    messages = [{"role": "system", "content": "Be brief."}, *turn * 20, *HELLO]
    reply = post(hostler, "/api/chat", messages=messages, stream=False, options={"temperature": 0}).json()
    assert reply["message"]["content"] == parrot.ANSWER
    assert 512 < reply["prompt_eval_count"] <= 896
    assert hostler.http.get("/hostler/requests").json()["requests"][-1]["dropped_messages"] in range(28, 36, 2)
    assert post(hostler, "/api/chat", messages=messages, truncate=False).status_code == 400
    assert post(hostler, "/api/chat", messages=[{"role": "user", "content": "x" * 2000}]).status_code == 400
    assert hostler.chat(messages=messages).status_code == 400
    assert text_of(hostler.chat(temperature=0)) == parrot.ANSWER


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python"])
def test_embeddings_are_truncated_and_shortened_on_request(lab, engine):
    hostler = lab.hostler(models={"m": {"source": real.model(real.EMBEDDER), "engine": real.need(engine)}})
    reply = post(hostler, "/api/embed", input=[LONG, LONG * 100, "short"]).json()
    assert reply["prompt_eval_count"] == 511 + 511 + 3
    assert reply["embeddings"][0] == pytest.approx(reply["embeddings"][1], abs=1e-4)
    assert post(hostler, "/api/embed", input=LONG, truncate=False).status_code == 400
    for text in (LONG, LONG * 100):
        error = post(hostler, "/embeddings", input=text).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "`truncate: true`" in error["message"]
    assert post(hostler, "/embeddings", input=LONG, truncate=True).is_success

    def vector(**fields):
        return post(hostler, "/v1/embeddings", input="short", **fields).json()["data"][0]["embedding"]

    whole = vector()
    start = pytest.approx([value / math.hypot(*whole[:128]) for value in whole[:128]], abs=1e-4)
    assert vector(dimensions=384) == pytest.approx(whole, abs=1e-4)
    assert vector(dimensions=128) == start
    assert array("f", base64.b64decode(vector(dimensions=128, encoding_format="base64"))).tolist() == start
    assert post(hostler, "/v1/embeddings", input="a", dimensions=385).json()["error"]["param"] == "dimensions"


def test_a_rerank_scores_all_documents_though_one_is_long(lab):
    hostler = lab.hostler(models={"m": {"source": real.model(real.RERANKER), "engine": real.need("llama-server")}})
    documents = ["Paris is in France.", LONG, "Tea is hot."]
    results = post(hostler, "/rerank", query="Where did the horse run?", documents=documents).json()["results"]
    assert (results[0]["index"], len(results)) == (1, 3)
    assert post(hostler, "/rerank", query="horse", documents=[{"text": LONG}]).is_success
    scores = post(hostler, "/rerank", query=LONG, texts=documents, return_text=True).json()
    assert {each["index"]: each["text"] for each in scores} == dict(enumerate(documents))
    assert post(hostler, "/rerank", query="a", documents=documents, truncate=False).status_code == 400

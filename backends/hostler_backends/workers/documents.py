"""The replies that are one JSON document: tokens, embeddings and rerank, in llama-server's form."""

import base64
import struct
from typing import Any

from .model import Body, Embedder, RequestError, Reranker, Tokenizer, unsupported


def tokenize_reply(model: Tokenizer, body: Body) -> Body:
    """The response to a request to /tokenize."""
    if body.get("parse_special") is False:
        raise unsupported("This engine always reads special tokens as such. Leave `parse_special` out.")
    tokens = model.tokenize(body["content"], body.get("add_special", False))
    if not body.get("with_pieces"):
        return {"tokens": tokens}
    return {"tokens": [{"id": token, "piece": _piece(model.detokenize([token]))} for token in tokens]}


def detokenize_reply(model: Tokenizer, body: Body) -> Body:
    return {"content": model.detokenize(body["tokens"]).decode(errors="replace")}


def _piece(data: bytes) -> str | list[int]:
    """A token's text, or its bytes if they are only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def embeddings_reply(model: Embedder, body: Body) -> Body:
    """The response to a request for embeddings."""
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    vectors, tokens = model.embeddings(texts)
    wants_base64 = body.get("encoding_format") == "base64"
    data = []
    for index, vector in enumerate(vectors):
        embedding = _as_base64(vector) if wants_base64 else list(vector)
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return {
        "object": "list",
        "model": body["model"],
        "data": data,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _as_base64(vector: list[float]) -> str:
    """A vector as OpenAI encodes it: little-endian 32-bit floats, in base64."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def rerank_reply(model: Reranker, body: Body) -> Body:
    """The response to a request to rerank, with the best document first."""
    documents: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in body["documents"]]
    if not all(isinstance(document, str) for document in documents):
        raise RequestError("Each of the `documents` must be a text, or an object with a `text`.")
    scores, tokens = model.scores(body["query"], documents)
    ranked = sorted(enumerate(scores), key=lambda each: -each[1])[: body.get("top_n")]
    return {
        "object": "list",
        "model": body["model"],
        "results": [{"index": index, "relevance_score": score} for index, score in ranked],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }

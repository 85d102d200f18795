"""Embedding and rerank models on mlx-vlm.

Each text is read by itself. No padding can then change its result, and the memory is that of one context.
"""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models.pooling import read_pooling_config
from mlx_vlm.reranker import RerankerKind, reranker_kind
from mlx_vlm.reranker_loader import load_reranker
from mlx_vlm.utils import load_config
from transformers import AutoTokenizer

from .model import RequestError, check_token_ids, too_long
from .vlm_thread import on_model_thread


class Encoder:
    """What the two kinds share. It implements `Tokenizer`."""

    model: Any

    def __init__(self, folder: Path, context: int) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._context = context

    @on_model_thread
    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special, verbose=False))

    @on_model_thread
    def detokenize(self, tokens: list[int]) -> bytes:
        check_token_ids(tokens, len(self._tokenizer), "tokens")
        return str(self._tokenizer.decode(tokens)).encode()

    def _check_length(self, tokens: int) -> None:
        if tokens > self._context:
            raise too_long(tokens, self._context)


class EmbeddingModel(Encoder):
    """Implements `Embedder`."""

    @on_model_thread
    def __init__(self, folder: Path, context: int, lazy: bool = False) -> None:
        super().__init__(folder, context)
        self.model = load_embedding_model(folder, lazy=lazy)
        self.model.pooling_config = read_pooling_config(folder)

    def embeddings(self, texts: list[Any]) -> tuple[list[list[float]], int]:
        # A list of numbers is one input's tokens.
        inputs = [texts] if isinstance(texts[0], int) else texts
        token_lists = [self._tokens_of(each) for each in inputs]
        return [self._vector(tokens) for tokens in token_lists], sum(map(len, token_lists))

    def _tokens_of(self, text: object) -> list[int]:
        if isinstance(text, str):
            tokens = self.tokenize(text, add_special=True)
        elif isinstance(text, list) and all(isinstance(token, int) for token in text):
            check_token_ids(text, len(self._tokenizer), "input")
            tokens = text
        else:
            raise RequestError("Each `input` must be a text, or a list of token ids.")
        if not tokens:
            raise RequestError("An `input` is empty. Leave it out.")
        self._check_length(len(tokens))
        return tokens

    @on_model_thread
    def _vector(self, tokens: list[int]) -> list[float]:
        input_ids = mx.array([tokens])
        output = self.model(input_ids, attention_mask=mx.ones_like(input_ids))
        return list(output.text_embeds[0].tolist())


class RerankModel(Encoder):
    """Implements `Reranker`. Its scores are on llama-server's scales."""

    @on_model_thread
    def __init__(self, folder: Path, context: int, lazy: bool = False) -> None:
        super().__init__(folder, context)
        self._config = load_config(folder)
        self._is_classifier = reranker_kind(self._config) is RerankerKind.SEQUENCE_CLASSIFIER
        self.model, self._processor = load_reranker(folder, lazy=lazy, trust_remote_code=False)

    def scores(self, query: str, documents: list[str]) -> tuple[list[float], int]:
        score = self._logit_of_classifier if self._is_classifier else self._probability_of_yes
        results = [score(query, document) for document in documents]
        return [value for value, _ in results], sum(tokens for _, tokens in results)

    @on_model_thread
    def _logit_of_classifier(self, query: str, document: str) -> tuple[float, int]:
        # mlx-vlm's own scoring would squash the logit, and cut a long document without a word.
        pair = self._tokenizer([query], [document], verbose=False)
        tokens = len(pair["input_ids"][0])
        self._check_length(tokens)
        output = self.model(**{name: mx.array(values) for name, values in pair.items()})
        return output.logits.item(), tokens

    @on_model_thread
    def _probability_of_yes(self, query: str, document: str) -> tuple[float, int]:
        """Asks a decoder whether the document answers the query."""
        # This brings in all of mlx-vlm's server, which a classifier is spared.
        from mlx_vlm.server import reranking

        words = [reranking.TEXT_PREFIX, reranking.DEFAULT_INSTRUCTION, query, document, reranking.TEXT_SUFFIX]
        self._check_length(len(self._tokenizer.encode("".join(words), verbose=False)))
        query_item = reranking.RerankItem(text=query)
        items = [reranking.RerankItem(text=document)]
        (score,), tokens = reranking.score_documents(self.model, self._processor, self._config, query_item, items, None)
        return score, tokens

"""The interface between an engine and the code that the workers share."""

import secrets
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .markup import Markup, ReplyStart

Body = dict[str, Any]
"""A JSON object: a request's body, or a part of a request or of a reply."""

PENALTY_WINDOW = 64  # how many of the latest tokens the penalties look at, as in llama.cpp


class RequestError(Exception):
    """The request is at fault, or asks for something that this model can't do. The worker itself is fine."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def unsupported(message: str) -> RequestError:
    """The error for a valid request that this engine can't serve, though another might."""
    return RequestError(message, "unsupported", 501)


def too_long(tokens: int, context: int) -> RequestError:
    """The error for a prompt that doesn't fit the context."""
    return RequestError(
        f"The prompt has {tokens} tokens, and the context holds {context} tokens.", "context_length_exceeded"
    )


def check_token_ids(tokens: Iterable[int], vocabulary_size: int, field: str) -> None:
    if not all(0 <= token < vocabulary_size for token in tokens):
        raise RequestError(f"`{field}` takes token ids from 0 to {vocabulary_size - 1}.")


class Penalties(NamedTuple):
    """How strongly to discourage the tokens that were seen lately."""

    repeat: float  # scales a token's logit
    presence: float  # is subtracted from it once
    frequency: float  # is subtracted from it for each time that the token was seen


NO_PENALTIES = Penalties(repeat=1, presence=0, frequency=0)


@dataclass
class ChoiceRequest:
    """The request for one choice of one prompt."""

    body: Body
    is_cancelled: Callable[[], bool]  # whether Hostler has hung up; any thread may call it

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body

    @property
    def penalties(self) -> Penalties:
        return Penalties(
            repeat=float(self.body.get("repeat_penalty", NO_PENALTIES.repeat)),
            presence=float(self.body.get("presence_penalty", NO_PENALTIES.presence)),
            frequency=float(self.body.get("frequency_penalty", NO_PENALTIES.frequency)),
        )

    @property
    def top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report at each step. None if no logprobs are wanted at all."""
        # In a chat, `logprobs` is a flag and `top_logprobs` is the number. In a text completion it is the number.
        logprobs = self.body.get("logprobs", False)
        if logprobs is False:
            return None
        if logprobs is True:
            return int(self.body.get("top_logprobs", 0))
        return int(logprobs)

    def seed(self) -> Any:
        """The request's seed, or else a new random one."""
        return self.body.get("seed", secrets.randbits(31))

    def max_tokens(self, prompt: Sequence[int], context: int) -> int:
        """How many tokens may be generated after this prompt. It raises if the prompt is empty or leaves no room."""
        if not prompt:
            raise RequestError("The prompt is empty. Send at least one token.")
        if len(prompt) >= context:
            raise too_long(len(prompt), context)
        return min(int(self.body["max_tokens"]), context - len(prompt))

    def logit_bias(self, vocabulary_size: int) -> dict[int, float]:
        """What to add to the logit of each token id. It raises for an id that is not in the vocabulary."""
        bias = {int(token): float(value) for token, value in self.body.get("logit_bias", {}).items()}
        check_token_ids(bias, vocabulary_size, "logit_bias")
        return bias


@dataclass
class Step:
    """One generated token."""

    token: int
    text: str  # empty while the token ends in the middle of a character
    finish_reason: str | None = None
    logprob: float = 0
    top_logprobs: Sequence[tuple[int, float]] = ()  # the likeliest tokens and their logprobs, in any order


Steps = Generator[Step | None, None, None]
"""A choice's tokens, as they are generated. None reports progress during prefill. Closing it stops the generation."""


@dataclass
class Generation:
    """A request that a model has accepted."""

    prompt_tokens: int
    start: ReplyStart
    cached_tokens: int = 0  # how many of the prompt's tokens were in the KV cache; it is set by the first step
    steps: Steps = field(init=False)


class Tokenizer(Protocol):
    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        """The tokens of a text. Only with `add_special` does it add a BOS token or the like."""

    def detokenize(self, tokens: list[int]) -> bytes:
        """The text of some tokens. It raises for an id that is not in the vocabulary."""


class Embedder(Protocol):
    def embeddings(self, texts: list[Any]) -> tuple[list[list[float]], int]:
        """A vector for each text, and the count of all their tokens."""


class Reranker(Protocol):
    def scores(self, query: str, documents: list[str]) -> tuple[list[float], int]:
        """How well each document answers the query, and the count of all the tokens that were read."""


class LoadedModel(Tokenizer, Embedder, Protocol):
    """A model that an engine has loaded."""

    @property
    def markup(self) -> Markup:
        """How it marks its reasoning and its tool calls."""

    @property
    def llguidance_tokenizer(self) -> Any:
        """Its vocabulary as llguidance needs it, which also gives each token's bytes for logprobs."""

    @property
    def concurrency(self) -> int:
        """How many requests it really runs at once."""

    def save(self, slot: int, file: Path) -> int:
        """Writes the KV cache of the last request with this `id_slot` to a file, and returns its count of tokens."""

    def restore(self, slot: int, file: Path) -> int:
        """Loads a KV cache that `save` wrote, and returns its count of tokens."""

    def erase(self, slot: int) -> None:
        """Forgets the KV cache of the last request with this `id_slot`."""

    def render(self, body: Body) -> str:
        """The prompt that its chat template makes of a chat request."""

    def generate(self, request: ChoiceRequest) -> Generation:
        """Begins one choice. A bad request raises here, before anything is computed."""

"""llama-server's routes for editors and tools: /infill, /tokenize, /detokenize and /apply-template."""

from functools import partial

import msgspec
from msgspec.structs import replace

from hostler_backends.protocol import fields
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import read_members
from hostler_backends.protocol.request import Json, Kind

from ...errors import HostlerError
from ..body import read_object
from ..dialect import Parsed
from ..translation import Ending, Translation
from ..writers import writer_for
from .checks import check_fields
from .replies import DocumentWriter, error_body
from .requests import completion_request, read_chat, read_document, require

# These only tune llama-server's own route. With `samplers`, no other engine could take the request.
_IGNORED = ("input_prefix", "input_suffix", "samplers", "response_fields", "id_slot", "cache_prompt")
_NANOSECONDS = 10**9


def read_infill(body: bytes) -> Parsed:
    """Reads a request to /infill as a text completion with a `suffix`."""
    members = read_object(body)
    given = check_fields(members, fields.INFILL)
    require(given, "input_prefix", "input_suffix")
    # Editors send `prompt` for the line of the cursor, which comes after the prefix.
    own = {"prompt": given["input_prefix"] + given.get("prompt", ""), "suffix": given["input_suffix"]}
    own["input_extra"] = given.get("input_extra", [])
    # An editor asks for no tokens to have its context read ahead of time, and a worker must be asked for one.
    only_warms_cache = given.get("n_predict") == 0
    if only_warms_cache:
        own["n_predict"] = 1
    members = {name: value for name, value in members.items() if name not in _IGNORED}
    members |= read_members(msgspec.json.encode(own))
    request = completion_request(members, check_fields(members, fields.COMPLETION))
    return request, writer_for(partial(InfillTranslation, request.model), request.stream, only_warms_cache)


def read_tokenize(body: bytes) -> Parsed:
    return read_document(read_object(body), Kind.TOKENIZE, Ability.TOKENIZE, fields.TOKENIZE, "content")


def read_detokenize(body: bytes) -> Parsed:
    return read_document(read_object(body), Kind.DETOKENIZE, Ability.TOKENIZE, fields.DETOKENIZE, "tokens")


def read_template(body: bytes) -> Parsed:
    chat, _ = read_chat(body)
    request = replace(chat, kind=Kind.TEMPLATE, needs=chat.needs | {Ability.TOKENIZE}, stream=False)
    return request, partial(DocumentWriter, request.model)


class InfillTranslation(Translation):
    """A reply of /infill. The last event of a stream has the same shape as a whole reply."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model
        self._pieces: list[str] = []

    def text(self, text: str, is_reasoning: bool, logprobs: list[Json]) -> None:
        self._pieces.append(text)
        self.events.append({"content": text, "stop": False})

    def end(self, ending: Ending) -> Json:
        prefilled = ending.prompt_tokens - ending.cached_tokens
        timings = _timing("prompt", prefilled, ending.durations.prefill)
        timings |= _timing("predicted", ending.output_tokens, ending.durations.decode)
        summary = {
            "stop": True,
            "stop_type": "limit" if ending.cutoff else "eos",
            "model": self._model,
            "tokens_evaluated": ending.prompt_tokens,
            "tokens_predicted": ending.output_tokens,
            "tokens_cached": ending.prompt_tokens + ending.output_tokens,
            "truncated": False,
            "timings": {"cache_n": ending.cached_tokens, **timings},
        }
        self.events.append({"content": "", **summary})
        return {"content": "".join(self._pieces), **summary}

    def heartbeat(self) -> None:
        self.events.append({"content": "", "stop": False})

    def fail(self, error: HostlerError) -> None:
        self.events.append(msgspec.json.decode(error_body(error)))

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)


def _timing(phase: str, tokens: int, nanoseconds: int) -> Json:
    seconds = nanoseconds / _NANOSECONDS
    speed = tokens / seconds if seconds else 0
    return {f"{phase}_n": tokens, f"{phase}_ms": seconds * 1000, f"{phase}_per_second": speed}

"""Cuts the texts of an embeddings or rerank request to what an engine's context holds, by its own tokenizer."""

import dataclasses

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from hostler_backends.protocol.engine_api import EngineApi
from hostler_backends.protocol.request import Kind, Request

from ..errors import HostlerError
from ..fleet import Worker
from ..offload import offload

# An encoder puts a few special tokens around a query and a document. A decoder puts them into a prompt.
_AROUND_PAIR_OF_ENCODER = 4
_AROUND_PAIR_OF_DECODER = 128


async def truncated(worker: Worker, request: Request) -> Request:
    """Returns the request with the end of each text that is too long left out. Other servers see to that themselves."""
    info = worker.variant.info
    context = worker.variant.context
    if not (request.truncates and info and context):
        return request
    with worker.upstream.own_routes() as engine:
        if request.kind is Kind.EMBEDDINGS:
            return await _with_shorter(request, "input", engine, context - 1)
        room = context - 1 - (_AROUND_PAIR_OF_ENCODER if "bert" in info.architecture else _AROUND_PAIR_OF_DECODER)
        query = msgspec.json.decode(request.other["query"], type=str)
        query = await engine.shortened(query, room // 2)
        request = replace(request, other={**request.other, "query": Raw(msgspec.json.encode(query))})
        return await _with_shorter(request, "documents", engine, room - len(await engine.tokenize(query)))


def offering_truncation(error: HostlerError, request: Request, worker: Worker | None) -> HostlerError:
    """Names `truncate` in the error for a text that is too long, if it would have helped."""
    # Without a worker, the text was refused for the engines' contexts alone.
    is_for_engine = worker is None or worker.variant.info is not None
    could_be_cut = is_for_engine and request.kind in (Kind.EMBEDDINGS, Kind.RERANK) and not request.truncates
    if error.code != "context_length_exceeded" or not could_be_cut:
        return error
    # The advice goes first, because the message may end with the engine's own words.
    advice = "Send `truncate: true` to have long texts cut to fit. "
    quote_start = None if error.quote_start is None else len(advice) + error.quote_start
    return dataclasses.replace(error, message=advice + error.message, quote_start=quote_start)


async def _with_shorter(request: Request, field: str, engine: EngineApi, limit: int) -> Request:
    value = await offload(request.size, msgspec.json.decode, request.other[field])
    # A list of numbers is one input's tokens.
    is_one = not isinstance(value, list) or isinstance(value[0], int)
    inputs: list[object] = []
    for each in [value] if is_one else value:
        if isinstance(each, str):
            inputs.append(await engine.shortened(each, limit))
        elif isinstance(each, dict) and isinstance(each.get("text"), str):
            inputs.append(each | {"text": await engine.shortened(each["text"], limit)})
        else:
            inputs.append(each[:limit] if isinstance(each, list) else each)
    encoded = await offload(request.size, msgspec.json.encode, inputs[0] if is_one else inputs)
    return replace(request, other={**request.other, field: Raw(encoded)})

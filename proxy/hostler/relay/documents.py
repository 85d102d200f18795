"""The attempt for embeddings, rerank and tokenising, whose reply is a JSON document and no stream."""

from contextlib import nullcontext

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from hostler_backends.protocol.chunks import UNREADABLE, Chunk
from hostler_backends.protocol.request import Json, Kind, Request
from hostler_backends.protocol.usage import token_count

from ..background import Background, Paused
from ..catalog import Selection
from ..errors import HostlerError
from ..fleet import Ticket, Worker
from ..offload import offload
from ..upstream.exchange import Exchange
from ..upstream.transfer import not_a_reply
from ..upstream.upstream import Sender
from ..variants import Variant
from .attempt import Sink
from .lengths import long_enough
from .meter import Meter
from .retry import Failure, RetryState
from .truncation import offering_truncation, truncated
from .vectors import with_dimensions

# Inputs to embed go to the worker so many at a time. No reply is then large enough to hold up the event loop, each
# shows the watchdog progress, and other requests get their turns in between.
_BATCH_INPUTS = 64
_MAX_VECTOR_BYTES = 512 * 2**20


class Documents:
    """An `Attempt` that gives the sink one chunk for each batch.

    Nothing is sent before the last, so a try after a failure begins anew. A pause comes between two batches.
    """

    committed = False
    is_whole = False

    def __init__(
        self, request: Request, sender: Sender, sink: Sink, meter: Meter, background: Background | None
    ) -> None:
        self.kind = request.kind
        self.usage: Json | None = None
        self._request = request
        self._sender = sender
        self._sink = sink
        self._meter = meter
        self._background = background
        self._batches_done = 0
        self._vector_bytes = 0
        self._paused_on: Variant | None = None  # Another variant's vectors would differ, so only this one may go on.
        self._machines: set[str] = set()  # Those that could run the current try.

    @property
    def resumes(self) -> bool:
        return self._paused_on is not None

    async def candidates(self, selection: Selection) -> list[Variant]:
        variants = selection.able_to(self._request.needs, self._request.needed_for)
        if same := [variant for variant in variants if self._paused_on and variant.runs_like(self._paused_on)]:
            return same
        self._paused_on = None
        try:
            return await long_enough(variants, self._request)
        except HostlerError as error:
            raise offering_truncation(error, self._request, None) from None

    async def ticket(self, variants: list[Variant], state: RetryState) -> Ticket:
        self._machines = {variant.machine for variant in variants}
        return Ticket(
            arrived=self._meter.arrived,
            variants=variants,
            avoided_workers=state.avoided_workers,
            alone=state.alone,
            keep_alive=self._request.keep_alive,
            size=self._request.size,
            token_limit=0,
            peer=self._sender.peer,
            background=self._background,
            was_paused=state.was_paused,
        )

    async def run(self, worker: Worker, state: RetryState) -> None:
        if not self.resumes:
            self.usage = None
            self._batches_done = 0
            self._vector_bytes = 0
            self._sink.begin(worker)
        self._paused_on = None
        batches = await offload(self._request.size, _batches, self._request)
        background = self._background
        try:
            with background.running(lambda: self._batches_done < len(batches)) if background else nullcontext():
                for batch in batches[self._batches_done :]:
                    if background:
                        background.pause_if_asked()
                    await self._take(worker, await self._ask(worker, await truncated(worker, batch)))
        except Paused:
            self._paused_on = worker.variant
            raise

    async def _take(self, worker: Worker, chunk: Chunk) -> None:
        self._vector_bytes += len(chunk.members.get("data", b""))
        if self._vector_bytes > _MAX_VECTOR_BYTES:
            message = f"The vectors would take over {_MAX_VECTOR_BYTES >> 20} MiB. Send fewer inputs at a time."
            raise HostlerError(413, "request_too_large", message, param="input")
        try:
            if self._batches_done:
                self._append(chunk, first_index=self._batches_done * _BATCH_INPUTS)
            self.usage = chunk.usage
            self._meter.observe([chunk])
            await self._sink.write([chunk])
        except UNREADABLE:
            raise not_a_reply(worker.id) from None
        self._batches_done += 1

    async def _ask(self, worker: Worker, request: Request) -> Chunk:
        with Exchange(worker.upstream, request, self._sender, can_move=lambda: len(self._machines) > 1) as exchange:
            self._meter.on_worker = exchange.open
            (chunk,) = await exchange.read()
        # Engines ignore `dimensions`. Any other worker is trusted with it.
        if worker.variant.info and request.kind is Kind.EMBEDDINGS and "dimensions" in request.other:
            dimensions = msgspec.json.decode(request.other["dimensions"], type=int)
            data = chunk.members["data"]
            chunk.members["data"] = await offload(len(data), with_dimensions, data, dimensions) if dimensions else data
        return chunk

    def failure(self, error: HostlerError, worker: Worker | None) -> Failure:
        return Failure(error=offering_truncation(error, self._request, worker), worker=worker)

    def _append(self, chunk: Chunk, first_index: int) -> None:
        """Makes a later batch's indexes and usage go on from those of the batches before it."""
        entries = msgspec.json.decode(chunk.members.get("data", b""), type=list[dict[str, Raw]])
        renumbered = []
        for position, entry in enumerate(entries):
            index = msgspec.json.decode(entry["index"], type=int) if "index" in entry else position
            renumbered.append({**entry, "index": first_index + index})
        chunk.members["data"] = Raw(msgspec.json.encode(renumbered))
        if self.usage:
            names = [name for name in ("prompt_tokens", "total_tokens") if name in self.usage]
            sums = {name: token_count(self.usage, name) + token_count(chunk.usage, name) for name in names}
            chunk.usage = self.usage | sums


def _batches(request: Request) -> list[Request]:
    if request.kind is not Kind.EMBEDDINGS:
        return [request]
    given = request.other["input"]
    # A list of numbers is one input's tokens.
    if bytes(memoryview(given)[:1]) != b"[" or not (b'"' in bytes(given) or b"[" in bytes(given)[1:]):
        return [request]
    inputs = msgspec.json.decode(given, type=list[Raw])
    batches = []
    for start in range(0, len(inputs), _BATCH_INPUTS):
        batch = msgspec.json.encode(inputs[start : start + _BATCH_INPUTS])
        batches.append(replace(request, other={**request.other, "input": Raw(batch)}, size=len(batch)))
    return batches

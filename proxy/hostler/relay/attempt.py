"""The two things that the relay's loop works with: an attempt, which talks to a worker, and a sink for its reply."""

from typing import Protocol

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json, Kind

from ..catalog import Selection
from ..errors import HostlerError
from ..fleet import Ticket, Worker
from ..variants import Variant
from .retry import Failure, RetryState


class Attempt(Protocol):
    """One request's way of using a worker. The loop runs it once for each try, and knows nothing of what it sends."""

    kind: Kind
    usage: Json | None  # That of the whole reply, once a worker has reported it.

    @property
    def committed(self) -> bool:
        """Whether the client has been sent output, so that a further try must resume and not start again."""

    @property
    def resumes(self) -> bool:
        """Whether the next try goes on from an earlier one. It does once the reply is committed, and after a pause."""

    @property
    def is_whole(self) -> bool:
        """Whether the sink has all of a streamed reply, so that a failure no longer matters."""

    async def candidates(self, selection: Selection) -> list[Variant]:
        """Returns the variants that could run the next try."""

    async def ticket(self, variants: list[Variant], state: RetryState) -> Ticket:
        """Returns the next try's claim on a worker of one of these variants."""

    async def run(self, worker: Worker, state: RetryState) -> None:
        """Makes one try. Every failure is a HostlerError."""

    def failure(self, error: HostlerError, worker: Worker | None) -> Failure:
        """Describes a failed try for the retry policy."""


class Sink(Protocol):
    """Where a reply's chunks go."""

    streams: bool

    @property
    def committed(self) -> bool:
        """Whether the client has been sent some of the model's output."""

    def begin(self, worker: Worker) -> None:
        """Starts the reply on this worker, and forgets any earlier try. It is not called once it is committed."""

    async def write(self, chunks: list[Chunk]) -> None: ...

    def hold(self) -> None:
        """Says that the model is writing output which the client can't have yet."""

    async def finish(self, usage: Json | None) -> None: ...

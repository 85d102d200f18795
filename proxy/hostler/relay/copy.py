"""The attempt for a transcription or for speech, whose reply is only copied."""

from hostler_backends.protocol.request import Json, Request

from ..background import Background
from ..catalog import Selection
from ..errors import HostlerError
from ..fleet import Ticket, Worker
from ..upstream.activity import BYTES_PER_TOKEN
from ..upstream.audio import AudioExchange, audio_tokens
from ..upstream.upstream import Sender
from ..variants import Variant
from .attempt import Sink
from .meter import Meter
from .retry import Failure, RetryState


class Copy:
    """An `Attempt` that gives the sink a reply's pieces. It can begin again until the client has been sent one."""

    is_whole = False  # Nothing is read after a reply's end, so no failure can come then.
    resumes = False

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
        self._machines: set[str] = set()  # Those that could run the current try.

    @property
    def committed(self) -> bool:
        return self._sink.committed

    async def candidates(self, selection: Selection) -> list[Variant]:
        return selection.able_to(self._request.needs, self._request.needed_for)

    async def ticket(self, variants: list[Variant], state: RetryState) -> Ticket:
        self._machines = {variant.machine for variant in variants}
        return Ticket(
            arrived=self._meter.arrived,
            variants=variants,
            avoided_workers=state.avoided_workers,
            alone=state.alone,
            size=round(audio_tokens(self._request) * BYTES_PER_TOKEN),
            token_limit=0,
            peer=self._sender.peer,
            background=self._background,
        )

    async def run(self, worker: Worker, state: RetryState) -> None:
        self.usage = None
        self._sink.begin(worker)
        # A model that also chats puts the request in one of its slots, whose conversation must be saved first.
        async with worker.cache.use(None, self._request):
            await self._pass_reply_on(worker)

    async def _pass_reply_on(self, worker: Worker) -> None:
        with AudioExchange(worker.upstream, self._request, self._sender, can_move=self._can_move) as exchange:
            self._meter.on_worker = exchange.open
            while chunks := await exchange.read():
                self.usage = chunks[-1].usage or self.usage
                self._meter.observe(chunks)
                await self._sink.write(chunks)

    def _can_move(self) -> bool:
        return not self.committed and len(self._machines) > 1

    def failure(self, error: HostlerError, worker: Worker | None) -> Failure:
        obstacle = "no worker can go on from the middle of a recording or of speech"
        return Failure(error=error, worker=worker, committed=self.committed, obstacle=obstacle)

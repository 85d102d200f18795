"""The supervisor of a model on an attached server, which Hostler can neither start nor stop."""

from hostler_backends.engines.peer import Peer

from ..speeds import Speed
from ..upstream.activity import Activity
from ..upstream.client import Client
from ..upstream.upstream import Upstream
from ..variants import Server
from . import health
from .states import Worker
from .supervisor import Reports


class ServerSupervisor:
    """Holds the connections to the server. Whether the server is up is known from its model list, in the catalog."""

    def __init__(self, worker: Worker, server: Server, fleet: Reports) -> None:
        self._worker = worker
        self._fleet = fleet
        self._client = Client(server.base_url, api_key=server.settings.api_key, pin=server.pin)

    def start(self) -> None:
        worker = self._worker
        # A llama-server sends nothing for a request until it has a slot.
        has_own_queue = worker.concurrency is None and not worker.variant.adapter.counts_each_token
        # Another Hostler measures its own speeds, without the time that a request spends in its queue.
        speed = Speed() if isinstance(worker.variant.adapter, Peer) else worker.group.speed
        activity = Activity(speed, has_own_queue=has_own_queue)
        upstream = Upstream(worker.id, self._client, worker.variant.adapter, activity)
        self._fleet.connected(worker, upstream)

    def check(self) -> None:
        # Asking for a token could make the server load a model, so it is judged by its clients' requests alone.
        self._fleet.checked(self._worker, works=True)

    async def time_without_work(self, silent_seconds: float) -> float | None:
        # Only an answer can show that a server is alive, and it is not troubled for one until that would matter.
        settings = self._worker.variant.settings
        if silent_seconds < settings.stall_timeout / 2:
            return 0
        timeout = min(settings.probe_timeout, settings.stall_timeout)
        if await health.answers(self._worker.upstream, timeout):
            return None
        return timeout

    def stop(self) -> None:
        # Open requests keep their connections, and finish.
        self._client.close()
        self._fleet.ended(self._worker)

    async def wait_until_ended(self) -> None:
        """Returns at once, because `stop` has nothing to wait for."""

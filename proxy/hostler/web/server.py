"""Puts the parts together, and serves until a signal asks Hostler to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from ..budget import Budget
from ..catalog import Catalog
from ..config import Settings
from ..fleet import Fleet
from ..history import History
from ..inventory import Inventory
from ..metrics import Metrics
from ..output import output
from ..records import log_request
from ..relay import Relay
from ..service.host import Host
from ..speeds import results_file, stored_speeds
from .admin import Admin
from .app import App
from .endpoint import Endpoint
from .feed import Feeds
from .guards import Guards
from .guest_app import GuestApp
from .guests import Guests
from .protocol import LimitedProtocol
from .refusals import Refusals
from .reload import Reloader
from .requests import Requests

log = logging.getLogger("hostler")

_TICK_SECONDS = 0.1  # This is how often uvicorn calls `on_tick`.
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


async def serve(
    settings: Settings,
    budget: Budget,
    sockets: list[socket.socket],
    reloader: Reloader,
    host: Host,
    on_ready: Callable[[Catalog], None],
) -> None:
    """Runs Hostler on these sockets. It returns when every worker has stopped."""
    metrics = Metrics()
    fleet = Fleet(metrics, settings, budget.bytes)
    try:
        fleet.speeds.update(stored_speeds())
    except (OSError, ValueError) as error:
        log.warning("%s is ignored: %s", results_file(), error)
    inventory = Inventory(settings, budget, fleet)
    history = History(settings.history)
    metrics.watch(fleet, inventory.servers.machines, lambda: history.dropped)
    endpoint = Endpoint(Relay(inventory, fleet), (metrics.request_finished, history.add, log_request), settings)
    feeds = Feeds(inventory, fleet, endpoint.open_meters)
    guests = Guests(settings.pair_listen, inventory, feeds)
    admin = Admin(inventory, fleet, metrics, Requests(history, endpoint.open_meters, fleet), reloader, guests)
    app = App(Guards(settings), endpoint, admin, feeds, Refusals(metrics))
    server = _Server(app, settings, host, fleet, on_drain=feeds.close)
    guests.new_connection = partial(server.connection_for, GuestApp(app, guests, feeds))
    loop = asyncio.get_running_loop()
    for number in _SIGNALS:
        loop.add_signal_handler(number, server.drain)
    loop.add_signal_handler(signal.SIGHUP, reloader.ask)

    async def adopt(new: Settings) -> None:
        app.guards = Guards(new)
        endpoint.settings = new
        server.settings = new
        history.max_age = new.history
        guests.address = new.pair_listen
        await inventory.adopt(new, Budget.of(new.memory, budget.machine))
        await fleet.saved_caches.trim()

    async def open_inventory() -> None:
        """Builds the first catalog, and then follows the config. The server listens meanwhile, and requests wait."""
        host.notify("READY=1")
        await guests.refresh()
        await inventory.start()
        on_ready(inventory.catalog)
        await fleet.saved_caches.trim()
        await asyncio.gather(reloader.run(adopt, fleet.redact), guests.run())

    try:
        async with asyncio.TaskGroup() as tasks:
            opening = tasks.create_task(open_inventory())
            keeping_history = tasks.create_task(history.run())
            await server.serve(sockets)
            opening.cancel()
            keeping_history.cancel()
    finally:
        await server.end_requests()
        await inventory.close()
        await fleet.close()
        await history.close()


class _Server(uvicorn.Server):
    """uvicorn's server, with Hostler's own way of stopping, and a tick for the clients' timeouts."""

    def __init__(self, app: App, settings: Settings, host: Host, fleet: Fleet, on_drain: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=LimitedProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # This is longer than clients keep a connection, so that one is never closed just as a request is sent.
            timeout_keep_alive=120,
        )
        super().__init__(config)
        self.settings = settings
        self._host = host
        self._fleet = fleet
        self._on_drain = on_drain

    def connection_for(self, app: GuestApp) -> asyncio.Protocol:
        """Makes a connection for another port. It has the same limits, and the server waits for it as it stops."""
        if not self.config.loaded:
            self.config.load()
        connection = LimitedProtocol(self.config, self.server_state, app_state={})
        connection.app = app
        return connection

    async def on_tick(self, counter: int) -> bool:
        output.flush()
        self._host.tick(busy=self._fleet.busy)
        for connection in list(self.server_state.connections):
            if isinstance(connection, LimitedProtocol):
                connection.tick(_TICK_SECONDS, self.settings.client_timeout)
        return self.should_exit

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to Hostler. uvicorn would raise one again at its end, before the workers had been stopped."""
        yield

    def drain(self) -> None:
        """Handles a signal to stop. The first lets requests finish, and a second one or the timeout ends them."""
        if self.should_exit:
            self.force_exit = True
            return
        seconds = self.settings.drain_timeout
        log.info("stopping; %d request(s) get up to %g s to finish", len(self.server_state.tasks), seconds)
        self.should_exit = True
        self._on_drain()
        self._host.notify("STOPPING=1")
        asyncio.get_running_loop().call_later(seconds, self.drain)

    async def _wait_tasks_to_complete(self) -> None:
        """Waits for requests and connections to end. Unlike uvicorn's own, it stops waiting at a second signal."""
        while (self.server_state.tasks or self.server_state.connections) and not self.force_exit:
            await self.on_tick(0)
            await asyncio.sleep(_TICK_SECONDS)

    async def end_requests(self) -> None:
        """Cancels the remaining requests, and gives them a second to send their errors."""
        tasks = list(self.server_state.tasks)
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)

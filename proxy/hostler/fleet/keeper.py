"""Sees one worker process from spawn to exit, and reports to the fleet. It changes no state itself."""

import asyncio
import logging
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from hostler_backends.engines.adapter import Program
from hostler_backends.engines.engine import Engine
from hostler_backends.process import LogTail, Process
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.request import Request

from ..caches import Saver, Slots, Store
from ..errors import Culprit, HostlerError
from ..logs import journal
from ..upstream.activity import Activity
from ..upstream.client import Client
from ..upstream.connection import Broken
from ..upstream.exchange import Upstream
from ..variants import environment
from . import health
from .states import State, Worker

log = logging.getLogger("hostler")

_GRACE_SECONDS = 5
_MAX_SOCKET_PATH = 103  # macOS's limit


class Reports(Protocol):
    keys: frozenset[str]
    store: Store

    def spawned(self, worker: Worker, pid: int, upstream: Upstream) -> None: ...
    def equipped(self, worker: Worker, batch: int, slots: Slots, saver: Saver) -> None: ...
    def became_ready(self, worker: Worker) -> None: ...
    def doubted(self, worker: Worker) -> None: ...
    def checked(self, worker: Worker, sound: bool) -> None: ...
    def ending(self, worker: Worker) -> None: ...
    def ended(self, worker: Worker, fault: str | None, log: LogTail) -> None: ...


class Keeper:
    def __init__(self, worker: Worker, program: Program, fleet: Reports) -> None:
        self._worker, self._program, self._fleet = worker, program, fleet
        self._log = LogTail(partial(journal.add, worker.variant.model, worker.id, from_worker=True))
        self._stop = asyncio.Event()
        self._doubt = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._stop.set()

    def check(self) -> None:
        self._doubt.set()

    async def _run(self) -> None:
        fault: str | None = "hit a bug in Hostler"
        try:
            env = environment(self._worker.variant.settings)
            self._program, notice = await asyncio.to_thread(self._program.as_installed, env)
            if notice:
                log.warning("%s: %s", self._worker.id, notice, extra=self._worker.about)
            with _address(self._program) as (address, client):
                upstream = Upstream(self._worker.id, client, self._program, Activity(self._worker.pool.speed))
                fault = await self._live(address, upstream)
        except (OSError, ValueError) as error:
            fault = f"could not be run ({error})"
        finally:
            self._fleet.ended(self._worker, fault, self._log)

    async def _live(self, address: str, upstream: Upstream) -> str | None:
        """Returns what went wrong, or None after a stop that was asked for."""
        settings = self._worker.variant.settings
        inherited = {k: v for k, v in environment(settings).items() if v not in self._fleet.keys or k in settings.env}
        folder = Path(address).parent if self._program.listens_on_socket else None
        command, env = self._program.command(address), self._program.environment(inherited, address)
        process = await Process.start(command, env, self._log, folder)
        self._fleet.spawned(self._worker, process.pid, upstream)
        watch = asyncio.create_task(self._watch(upstream, folder))
        exited = asyncio.create_task(process.exited.wait())
        tasks = [watch, exited, asyncio.create_task(self._stop.wait())]
        gently = False
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if self._stop.is_set() and not self._worker.faulty:
                gently = True
                watch.cancel()
                if self._worker.saver:
                    await self._worker.saver.save(self._worker.slots.all)
                return None
            await asyncio.wait([exited], timeout=0.1)  # a dying process's sockets close just before it exits
            return process.ending if exited.done() else watch.result() if watch.done() else "stopped producing tokens"
        finally:
            for task in tasks:
                task.cancel()
            self._fleet.ending(self._worker)
            upstream.client.close()
            await process.stop(_GRACE_SECONDS if gently else 0)

    async def _watch(self, upstream: Upstream, folder: Path | None) -> str:
        """Returns only if the worker never gets ready."""
        worker, settings, began = self._worker, self._worker.variant.settings, time.monotonic()
        try:
            async with asyncio.timeout(settings.start_timeout):  # Python 3.11's wait_for can swallow a cancellation
                probe = await health.first_result(upstream, self._program.probes)
                if isinstance(self._program, Engine) and folder and Ability.GENERATE in self._program.abilities:
                    await self._equip(self._program, upstream, folder)
        except TimeoutError:
            return f"produced no token within its `start_timeout` of {settings.start_timeout:g} s"
        except HostlerError as error:
            return f"runs but produces no token ({error})"
        patience = max(settings.probe_timeout, time.monotonic() - began)  # its weights may have been paged out
        self._fleet.became_ready(worker)
        while True:
            try:
                async with asyncio.timeout(worker.variant.settings.probe_interval):
                    await self._doubt.wait()
            except TimeoutError:
                await self._probe_if_idle(upstream)
            self._doubt.clear()
            if worker.state is State.CHECKING:
                self._fleet.checked(worker, await self._sound(upstream, probe, patience))

    async def _equip(self, engine: Engine, upstream: Upstream, folder: Path) -> None:
        """Only the engine knows whether it batches this model, and what `args` made of its slots."""
        batch = engine.concurrency
        with suppress(Broken, KeyError):
            batch = int((await upstream.client.ask("/props"))["total_slots"])
        slots = Slots(engine.cache_layout(batch).slots)
        key = await asyncio.to_thread(engine.cache_key, environment(self._worker.variant.settings))
        self._fleet.equipped(self._worker, batch, slots, Saver(self._fleet.store, engine, upstream, slots, folder, key))

    async def _probe_if_idle(self, upstream: Upstream) -> None:
        worker, last_used = self._worker, self._worker.last_used
        if worker.in_flight or await health.answers(upstream, worker.variant.settings.probe_timeout):
            return
        if worker.last_used == last_used:  # else a request came meanwhile, and may be why the answer was slow
            self._fleet.doubted(worker)

    async def _sound(self, upstream: Upstream, probe: Request, patience: float) -> bool:
        """A worker with requests in flight is excused for being slow or full."""
        busy = self._worker.in_flight > 0
        try:
            async with asyncio.timeout(patience):
                await health.produce(upstream, probe)
        except TimeoutError:
            return busy
        except HostlerError as error:
            return busy and error.culprit is Culprit.NOBODY
        return True


@contextmanager
def _address(program: Program) -> Iterator[tuple[str, Client]]:
    if not program.listens_on_socket:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        yield str(port), Client(f"http://127.0.0.1:{port}/v1")
        return
    short_enough = len(tempfile.gettempdir().encode()) + len("/hostler-12345678/worker.sock") <= _MAX_SOCKET_PATH
    folder = Path(tempfile.mkdtemp(prefix="hostler-", dir=None if short_enough else "/tmp"))  # mode 0700
    try:
        path = str(folder / "worker.sock")
        yield path, Client("http://localhost/v1", socket=path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)

"""The supervisor of a worker that Hostler starts. It sees one process from its spawn to its exit."""

import asyncio
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hostler_backends.engines.adapter import Program
from hostler_backends.engines.engine import Engine
from hostler_backends.family import cpu_seconds
from hostler_backends.process import LogTail, Process
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.engine_api import EngineApi
from hostler_backends.protocol.request import Request

from ..caches import PromptCache, SavedCaches, SlotSaver
from ..errors import Culprit, HostlerError
from ..logs import journal
from ..upstream.activity import Activity
from ..upstream.client import Client
from ..upstream.connection import Broken
from ..upstream.upstream import Upstream
from ..variants import environment
from . import health
from .states import State, Worker
from .supervisor import Fault, Reports

log = logging.getLogger("hostler")

_GRACE_SECONDS = 5  # From SIGTERM to SIGKILL.
_QUOTED_LINES = 12
_LOOKS_PER_TIMEOUT = 4
_LONGEST_GAP = 10
_LEAST_FROZEN_SECONDS = 3  # A load has idle moments, such as between two probes.
_MAX_SOCKET_PATH = 103  # This is macOS's limit.
# A process that waits for a GPU uses little CPU, but an idle one uses still less: about 0.02% of a core.
_LEAST_CPU_SHARE = 0.001
_LEAST_CPU_SECONDS = 0.015  # Linux counts in hundredths of a second.


@dataclass(frozen=True)
class _Listener:
    """Where a program is to listen."""

    address: str  # A socket's path, or a port.
    client: Client
    folder: Path | None = None  # The socket's private folder.


class ProcessSupervisor:
    """Spawns a worker, waits for its first token, probes it while it is idle, and saves its cache before a stop."""

    _task: asyncio.Task[None]

    def __init__(
        self, worker: Worker, program: Program, fleet: Reports, saved: SavedCaches, secrets: frozenset[str]
    ) -> None:
        """`secrets` are Hostler's API keys, which the process must not inherit."""
        self._worker = worker
        self._program = program
        self._fleet = fleet
        self._saved = saved
        self._secrets = secrets
        self._output = LogTail(partial(journal.add, worker.variant.model, worker.id, from_worker=True))
        self._stop_asked = asyncio.Event()
        self._check_asked = asyncio.Event()
        self._cpu_seconds = 0.0  # As they were when the process was last seen to work.

    def start(self) -> None:
        self._task = asyncio.create_task(self._supervise())

    def check(self) -> None:
        self._check_asked.set()

    async def time_without_work(self, silent_seconds: float) -> float | None:
        assert self._worker.pid is not None
        try:
            used = await asyncio.to_thread(cpu_seconds, self._worker.pid)
        except OSError:
            # Hostler is out of descriptors, and gives the worker the benefit of the doubt.
            return None
        least = max(self._worker.variant.settings.stall_timeout * _LEAST_CPU_SHARE, _LEAST_CPU_SECONDS)
        # The sum falls when a child of the process exits, which is a sign of work too.
        if abs(used - self._cpu_seconds) < least:
            return 0
        self._cpu_seconds = used
        return None

    def stop(self) -> None:
        self._stop_asked.set()

    async def wait_until_ended(self) -> None:
        await asyncio.wait([self._task])

    async def _supervise(self) -> None:
        worker = self._worker
        fault: Fault | None = Fault("hit a bug in Hostler")
        try:
            env = environment(worker.variant.settings)
            self._program, notice = await asyncio.to_thread(self._program.as_installed, env)
            if notice:
                log.warning("%s: %s", worker.id, notice, extra=worker.log_fields)
            with _listener(self._program) as listener:
                fault = await self._run_process(listener, env)
            if fault and worker.ready_at is None:
                fault = await self._missing_model() or fault
        except (OSError, ValueError) as error:
            fault = Fault(f"could not be run ({error})", lacks_file=isinstance(error, FileNotFoundError))
        except Exception:
            log.exception("%s hit a bug in Hostler", worker.id, extra=worker.log_fields)
        finally:
            self._fleet.ended(worker, fault, self._output.last(_QUOTED_LINES))

    async def _missing_model(self) -> Fault | None:
        info = self._worker.variant.info
        if info is None or await asyncio.to_thread(os.path.exists, info.path):
            return None
        return Fault(f"needs {info.path}, which is gone. Put it back, or change its `source`", lacks_file=True)

    async def _run_process(self, listener: _Listener, env: Mapping[str, str]) -> Fault | None:
        """Runs the process until it ends. It returns what went wrong, or None after a stop that was no fault."""
        worker = self._worker
        command = self._program.command(listener.address)
        process_env = self._program.environment(self._without_secrets(env), listener.address)
        process = await Process.start(command, process_env, self._output, listener.folder)
        activity = Activity(worker.group.speed, shows_slots=self._program.shows_slots)
        upstream = Upstream(worker.id, listener.client, self._program, activity)
        self._fleet.connected(worker, upstream, process.pid)

        monitoring = asyncio.create_task(self._monitor(upstream, listener.folder))
        exited = asyncio.create_task(process.exited.wait())
        frozen = asyncio.create_task(self._wait_until_frozen_in_load())
        tasks = [monitoring, exited, frozen, asyncio.create_task(self._stop_asked.wait())]
        grace = 0
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if self._stop_asked.is_set() and not worker.faulty:
                grace = _GRACE_SECONDS
                monitoring.cancel()
                await worker.cache.save_all()
                return _death_of(process) if process.exited.is_set() else None
            # A dying process's sockets close just before it exits, and its exit says more.
            await asyncio.wait([exited], timeout=0.1)
            if exited.done():
                return _death_of(process)
            if frozen.done():
                return Fault("did no work for its `stall_timeout`", may_be_chance=True)
            return Fault(monitoring.result() if monitoring.done() else "stopped producing tokens")
        finally:
            for task in tasks:
                task.cancel()
            self._fleet.ending(worker)
            upstream.client.close()
            await process.stop(grace)

    async def _wait_until_frozen_in_load(self) -> None:
        """Returns if an engine stops using the CPU while it loads. A command may be waiting for another program."""
        worker = self._worker
        timeout = worker.variant.settings.stall_timeout
        tick = min(timeout / _LOOKS_PER_TIMEOUT, _LONGEST_GAP)
        workless_seconds = 0.0
        while workless_seconds < max(timeout, _LEAST_FROZEN_SECONDS):
            if worker.ready_at is not None or not isinstance(self._program, Engine):
                await asyncio.Future()
            await asyncio.sleep(tick)
            has_worked = await self.time_without_work(workless_seconds) is None
            workless_seconds = 0 if has_worked or worker.ready_at else workless_seconds + tick

    def _without_secrets(self, env: Mapping[str, str]) -> dict[str, str]:
        """Drops the variables that hold one of Hostler's keys, unless the variant's own `env` sets them."""
        own = self._worker.variant.settings.env
        return {name: value for name, value in env.items() if value not in self._secrets or name in own}

    async def _monitor(self, upstream: Upstream, folder: Path | None) -> str:
        """Waits until the worker is ready, and then probes it for ever. It returns only if it never gets ready."""
        settings = self._worker.variant.settings
        began = time.monotonic()
        ready_path = self._program.ready_path
        try:
            async with asyncio.timeout(settings.start_timeout):
                probe = await self._wait_until_ready(upstream, folder)
        except TimeoutError:
            lack = f"gave no 200 for {ready_path}" if ready_path else "produced no token"
            return f"{lack} within its `start_timeout` of {settings.start_timeout:g} s"
        except HostlerError as error:
            return f"runs, but {error}" if ready_path else f"runs but produces no token ({error})"
        # A check may take as long as the load did, because the weights may have been paged out.
        check_timeout = max(settings.probe_timeout, time.monotonic() - began)
        self._fleet.became_ready(self._worker)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._worker.cache.save_when_idle())
            while True:
                await self._probe_or_check(upstream, probe, check_timeout)

    async def _wait_until_ready(self, upstream: Upstream, folder: Path | None) -> Request | None:
        """Returns the probe that the worker has answered, or None if it is judged by its `ready` path."""
        program = self._program
        if program.ready_path:
            await health.wait_until_ready(upstream, program.ready_path)
            return None
        probe = await health.first_result(upstream, program.probes)
        if isinstance(program, Engine) and folder and Ability.GENERATE in program.abilities:
            await self._equip(program, upstream, folder)
            upstream.activity.probe_seconds = await health.time_probe(upstream, probe)
        return probe

    async def _equip(self, engine: Engine, upstream: Upstream, folder: Path) -> None:
        """Probes the worker's chat template, and sets up its prompt cache.

        Only the engine knows if it batches this model, or what `args` did.
        """
        with suppress(Broken):
            await upstream.probe_template()
        concurrency = engine.concurrency
        with suppress(Broken):
            concurrency = await EngineApi(upstream.client.ask).concurrency() or concurrency
        key = await asyncio.to_thread(engine.cache_key, environment(self._worker.variant.settings))
        self._saved.forget_entries(key)
        saver = SlotSaver(self._saved, engine, engine.cache_layout(concurrency), upstream, folder, key)
        self._fleet.equipped(self._worker, concurrency, PromptCache(saver))

    async def _probe_or_check(self, upstream: Upstream, probe: Request | None, check_timeout: float) -> None:
        """Waits until a probe is due or a check is asked for, and makes it."""
        worker = self._worker
        try:
            async with asyncio.timeout(worker.variant.settings.probe_interval):
                await self._check_asked.wait()
        except TimeoutError:
            await self._probe_if_idle(upstream)
        self._check_asked.clear()
        if worker.state is State.CHECKING:
            self._fleet.checked(worker, await self._works(upstream, probe, check_timeout))

    async def _probe_if_idle(self, upstream: Upstream) -> None:
        worker = self._worker
        last_used = worker.last_used
        timeout = worker.variant.settings.probe_timeout
        if worker.in_flight or await health.answers(upstream, timeout, self._program.ready_path):
            return
        # If a request came meanwhile, that may be why the answer was slow.
        if worker.last_used == last_used:
            self._fleet.missed_probe(worker)

    async def _works(self, upstream: Upstream, probe: Request | None, timeout: float) -> bool:
        """Says whether the worker produces a result. One that has requests is excused for being slow or full."""
        is_busy = self._worker.in_flight > 0
        if probe is None:
            return await health.answers(upstream, timeout, self._program.ready_path) or is_busy
        try:
            async with asyncio.timeout(timeout):
                await health.produce(upstream, probe)
        except TimeoutError:
            return is_busy
        except HostlerError as error:
            return error.code == "overloaded" or (is_busy and error.culprit is Culprit.NOBODY)
        return True


def _death_of(process: Process) -> Fault:
    return Fault(process.ending, died=True, may_be_chance=True, gave_up=not process.was_killed)


@contextmanager
def _listener(program: Program) -> Iterator[_Listener]:
    """Chooses a free loopback port for a program, or keeps a private folder for its socket during the block."""
    if not program.listens_on_socket:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        yield _Listener(str(port), Client(f"http://127.0.0.1:{port}/v1"))
        return
    path_length = len(tempfile.gettempdir().encode()) + len("/hostler-12345678/worker.sock")
    parent = None if path_length <= _MAX_SOCKET_PATH else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="hostler-", dir=parent))
    try:
        path = str(folder / "worker.sock")
        yield _Listener(path, Client("http://localhost/v1", socket=path), folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)

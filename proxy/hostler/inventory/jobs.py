"""Background work of which only one copy runs at a time."""

import asyncio
from collections.abc import Coroutine


class Jobs:
    def __init__(self) -> None:
        self._tasks: dict[object, asyncio.Task[None]] = {}

    def start(self, key: object, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs work in the background and returns its task, or that of the same work if it is under way."""
        if key in self._tasks and not self._tasks[key].done():
            work.close()
        else:
            self._tasks[key] = asyncio.create_task(work)
        return self._tasks[key]

    def cancel(self, key: object) -> None:
        if key in self._tasks:
            self._tasks.pop(key).cancel()

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

"""Receives requests' bodies, within a limit for each and a total for all that Hostler holds."""

from starlette.types import Receive

from ..errors import Culprit, HostlerError, bad_request
from ..offload import offload

MAX_BODY_BYTES = 64 * 2**20
MAX_TOTAL_BYTES = 320 * 2**20
# Large bodies may take only so much of the total, so that a few of them can't shut everyone else out.
_MAX_TOTAL_FOR_LARGE = 256 * 2**20
_LARGE_BYTES = 2**20


class Bodies:
    """Adds up the bodies of the open requests, whether they are arriving, waiting or running."""

    def __init__(self) -> None:
        self.total_bytes = 0


class Body:
    """One request's body. It counts towards the total until its `with` block ends."""

    def __init__(self, bodies: Bodies, receive: Receive, announced_bytes: int, content_type: bytes = b"") -> None:
        self.content_type = content_type
        self._bodies = bodies
        self.receive = receive
        self._announced_bytes = announced_bytes
        self._counted_bytes = 0

    def __enter__(self) -> "Body":
        self._count(self._announced_bytes)
        return self

    def __exit__(self, *exception: object) -> None:
        self._bodies.total_bytes -= self._counted_bytes

    async def read(self) -> bytes:
        parts = []
        size = 0
        while True:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise bad_request("The client left before it had sent its request.")
            parts.append(message["body"])
            size += len(message["body"])
            if size > self._counted_bytes:
                self._count(size)
            if not message["more_body"]:
                return parts[0] if len(parts) == 1 else await offload(size, b"".join, parts)

    def _count(self, size: int) -> None:
        """Raises this body's share of the total to so many bytes, or refuses the request."""
        if size > MAX_BODY_BYTES:
            raise HostlerError(413, "request_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
        total = self._bodies.total_bytes - self._counted_bytes + size
        limit = _MAX_TOTAL_FOR_LARGE if size > _LARGE_BYTES else MAX_TOTAL_BYTES
        if size and total > limit:
            message = f"The open requests' bodies would take over {limit >> 20} MiB. Try again when some end."
            raise HostlerError(429, "queue_full", message, Culprit.NOBODY, retry_after=1)
        self._bodies.total_bytes = total
        self._counted_bytes = size

"""The one error type that reaches clients. Each dialect words it."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Culprit(StrEnum):
    """Who is at fault. The values are the `outcome` label of failed requests."""

    CLIENT = "client_error"
    WORKER = "worker_error"
    NOBODY = "unavailable"


class Retry(Enum):
    """How a further try could succeed."""

    ELSEWHERE = auto()
    OTHER_VARIANT = auto()
    LARGER = auto()  # on a variant with more context
    ALONE = auto()  # with a worker to itself
    AFRESH = auto()  # the catalog changed under it, which costs it no try


@dataclass(eq=False)
class HostlerError(Exception):
    status: int
    code: str
    message: str
    culprit: Culprit = Culprit.CLIENT
    retry: Retry | None = None
    param: str | None = None
    retry_after: int | None = None
    worker_status: int | None = None  # what a worker answered, if one got as far as answering
    sizes: tuple[int, int] | None = None  # of a prompt that is too long, and of the context

    @property
    def text(self) -> str:
        """A path in the message may hold bytes that are no text."""
        return self.message.encode(errors="replace").decode()

    def __str__(self) -> str:
        return self.message


def bad_request(message: str, param: str | None = None) -> HostlerError:
    return HostlerError(400, "invalid_request", message, param=param)


def unavailable(code: str, message: str, retry_after: int = 1) -> HostlerError:
    return HostlerError(503, code, message, Culprit.NOBODY, retry_after=retry_after)


def worker_failed(message: str) -> HostlerError:
    return HostlerError(502, "worker_failed", message, Culprit.WORKER, Retry.ELSEWHERE)

"""The one error type that reaches clients. Each dialect writes it in its own shape."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Culprit(StrEnum):
    """Who is at fault. The values are the `outcome` label of failed requests."""

    CLIENT = "client_error"
    WORKER = "worker_error"
    NOBODY = "unavailable"


class Retry(Enum):
    """How a further try could succeed."""

    ELSEWHERE = auto()  # On another worker.
    ANYWHERE = auto()  # On another worker, or else on the same one.
    OTHER_VARIANT = auto()  # On a variant that runs differently.
    LARGER = auto()  # On a variant with more context.
    ALONE = auto()  # With a worker to itself.
    AFRESH = auto()  # As before: the catalog had changed, or the worker had died. This does not count as a try.


@dataclass(eq=False)
class HostlerError(Exception):
    """A failure, with all that is needed to tell the client and to decide on a retry."""

    status: int  # The HTTP status for the client.
    code: str
    message: str
    culprit: Culprit = Culprit.CLIENT
    retry: Retry | None = None  # It is None if no further try could succeed.
    param: str | None = None  # The request's field that is at fault.
    retry_after: int | None = None  # The seconds for the Retry-After header.
    worker_status: int | None = None  # The worker's HTTP status, if it got as far as answering.
    in_doubt: bool = False  # The worker answered 500, which may yet prove to be the request's fault.
    sizes: tuple[int, int] | None = None  # For a prompt that is too long: its tokens, and the context's.
    quote_start: int | None = None  # Where a worker's own words begin in the message. They may repeat the prompt.
    quotes_reply: bool = False  # Those words are, or hold, a part of the reply.

    @property
    def text(self) -> str:
        """The message, made safe to encode as UTF-8. A file's path in it may hold bytes that are not valid text."""
        return self.message.encode(errors="replace").decode()

    def __str__(self) -> str:
        return self.message


def bad_request(message: str, param: str | None = None) -> HostlerError:
    """Returns a 400, for a request that the client must change."""
    return HostlerError(400, "invalid_request", message, param=param)


def not_allowed(message: str) -> HostlerError:
    """Returns a 403, for a key that lacks the right."""
    return HostlerError(403, "not_allowed", message)


def not_an_admin(key_name: str) -> HostlerError:
    return not_allowed(f"The key {key_name} may not administer. Use another, or give it `admin: true` in `api_keys`.")


def unavailable(code: str, message: str, retry_after: int = 1) -> HostlerError:
    """Returns a 503, for a request that may succeed if the client sends it again later."""
    return HostlerError(503, code, message, Culprit.NOBODY, retry_after=retry_after)


def shutting_down() -> HostlerError:
    return unavailable("shutting_down", "Hostler shut down before the reply was done.")


def internal_error() -> HostlerError:
    return HostlerError(500, "internal_error", "Hostler hit a bug; its log has more.", Culprit.NOBODY)


def out_of_descriptors() -> HostlerError:
    fix = "Close idle connections, or raise its limit of open files."
    return unavailable("overloaded", f"Hostler has no file descriptor to spare. {fix}")


def worker_failed(message: str) -> HostlerError:
    """Returns a 502, for a worker's failure. The request may be tried on another worker."""
    return HostlerError(502, "worker_failed", message, Culprit.WORKER, Retry.ELSEWHERE)

"""What a worker's error means: what the client is told, who is at fault, and how another try could succeed."""

import re

import msgspec

from hostler_backends.engines.adapter import Adapter, Cause, Program
from hostler_backends.protocol.chunks import UNREADABLE
from hostler_backends.protocol.request import Json, Kind

from ..errors import Culprit, HostlerError, Retry, bad_request, worker_failed
from .connection import Connection

_MAX_QUOTE = 2000
_HTML = re.compile(r"\s*<(?:!doctype|html|head|body)", re.IGNORECASE)
_TITLE = re.compile(r"<title>([^<]{1,200})", re.IGNORECASE)
# A long prompt may run a worker out of memory each time, and it is still the worker that has failed.
_OWN_TROUBLE = re.compile(
    r"(?:out of|not enough|insufficient|more(?: system)?) memory|(?:failed|unable) to allocate|bad_alloc"
    r"|compute error|cuda error|resource limit|runner (?:process )?has",
    re.IGNORECASE,
)
_TAG = re.compile("<[^<>]*>")
_CODE = re.compile(r"[\w.-]+")
_TOKEN_COUNT = re.compile(r"(\d{1,9}) (?:input )?tokens")


def refusal(who: str, adapter: Adapter, kind: Kind, status: int | None, body: bytes, is_alone: bool) -> HostlerError:
    """Turns a worker's error into Hostler's.

    `status` is None for an error inside a stream. `is_alone` says that Hostler had no other request on the worker.
    """
    error = _error_object(body.decode(errors="replace"))
    said = str(error.get("message") or describe_body(body))[:_MAX_QUOTE]
    if status is None:
        code = error.get("code")
        status = code if type(code) is int and 400 <= code < 600 else 500
    cause = adapter.cause(error)
    if cause is Cause.CONTEXT_FULL and is_alone:
        cause = Cause.TOO_LONG
    if cause:
        result = _by_cause(who, cause, status, error, said)
    elif status == 404 and kind is Kind.CHAT and not isinstance(adapter, Program):
        # Every server has this route, so it is the model that is missing.
        result = worker_failed(f"{who} is listed by its server, which answers 404 for it: {said}")
    else:
        result = _by_status(who, status, error, said)
    return with_quote(result, said)


def with_quote(error: HostlerError, said: str) -> HostlerError:
    """Marks where a worker's words begin, if the message ends with them."""
    if error.message.endswith(said):
        error.quote_start = len(error.message) - len(said)
    return error


def describe_body(body: bytes) -> str:
    """Says what a body is that is not what was asked for: a web page by its title, or else by its start."""
    text = body[: 2 * _MAX_QUOTE].decode(errors="replace").strip()
    if not _HTML.match(text):
        return text[:_MAX_QUOTE] or "no reason given"
    title = _TITLE.search(text)
    words = " ".join(_TAG.sub(" ", title[1] if title else text).split())
    page = f"a web page that says {words[:200]!r}"
    return f"{page}. Check its `url`, and any proxy or login before it."


def redirection(connection: Connection) -> str:
    """Says where a redirect leads, in words that complete "the server ...". Its query may hold a token."""
    target = connection.headers.get(b"location", b"").decode(errors="replace").partition("?")[0][:200]
    return f"answers with a redirect ({connection.status}) to {target!r}, which is not followed. Check its `url`"


def _by_cause(who: str, cause: Cause, status: int, error: Json, said: str) -> HostlerError:
    match cause:
        case Cause.TOO_LONG:
            message = f"The prompt is too long for {who}. Shorten it, or raise the variant's `context`. It said: {said}"
            return HostlerError(400, "context_length_exceeded", message, retry=Retry.LARGER, sizes=_sizes(error, said))
        case Cause.POOL_FULL | Cause.CONTEXT_FULL:
            fix = "Try again, raise `context` or lower `parallel`."
            message = f"The requests on {who} filled its shared context. {fix}"
            return HostlerError(503, "context_pool_full", message, Culprit.NOBODY, Retry.ALONE, retry_after=1)
        case Cause.BAD_OUTPUT:
            fix = "Try again, or simplify the schema or tools."
            message = f"{who} can't parse its model's output. {fix} It said: {said}"
            return HostlerError(502, "bad_output", message, Culprit.NOBODY, quotes_reply=True)
        case Cause.BAD_REQUEST:
            return bad_request(said)
        case Cause.UNSUPPORTED:
            return _unsupported(who, status, said)


def _by_status(who: str, status: int, error: Json, said: str) -> HostlerError:
    if status in (401, 403):
        return worker_failed(f"{who} refused Hostler with a {status}. Check its `api_key` in the config.")
    if status in (404, 405, 501):
        return _unsupported(who, status, said)
    if status == 508:
        return HostlerError(508, "loop_detected", said, Culprit.NOBODY, Retry.OTHER_VARIANT)
    if status in (408, 429):
        message = f"{who} is busy: {said}"
        return HostlerError(429, "worker_busy", message, Culprit.NOBODY, Retry.ELSEWHERE, retry_after=1)
    if 400 <= status < 500:
        # A code is logged and recorded, so a sentence in its place is dropped.
        code = error.get("code")
        if not (isinstance(code, str) and _CODE.fullmatch(code)):
            code = "invalid_request"
        param = error["param"] if isinstance(error.get("param"), str) else None
        return HostlerError(status, code, said, param=param)
    failure = worker_failed(f"{who} failed with a {status}: {said}")
    failure.in_doubt = status == 500 and not _OWN_TROUBLE.search(said)
    return failure


def _unsupported(who: str, status: int, said: str) -> HostlerError:
    return HostlerError(400, "unsupported", f"{who} doesn't offer this ({status}): {said}", retry=Retry.OTHER_VARIANT)


def _sizes(error: Json, said: str) -> tuple[int, int] | None:
    """Finds the tokens of the prompt and of the context in an error for a prompt that is too long."""
    counts = [error[key] for key in ("n_prompt_tokens", "n_ctx") if type(error.get(key)) is int]
    if not counts:
        counts = [int(digits) for digits in _TOKEN_COUNT.findall(said)]
    if len(counts) < 2:
        return None
    # Servers name the two in either order, but the prompt is the larger.
    return max(counts[:2]), min(counts[:2])


def _error_object(body: str) -> Json:
    """Finds the error in a body. Servers put its message at `error.message`, `error`, `message` or `detail`."""
    try:
        value = msgspec.json.decode(body, type=Json)
    except UNREADABLE:
        return {}
    inner = value.get("error") or value.get("detail") or value
    return inner if isinstance(inner, dict) else {"message": inner}

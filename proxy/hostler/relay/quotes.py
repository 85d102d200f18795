"""Words an error for a request's record, which must hold nothing of the prompt or the reply."""

import re

import msgspec

from hostler_backends.protocol.request import Request

from ..errors import HostlerError

_LONGEST_MESSAGE = 500
_LONGEST_QUOTE = 200
_MOST_BYTES_TO_SEARCH = 2**20  # The search is on the event loop.
_INPUT_FIELDS = ("input", "input_extra", "suffix", "query", "documents", "content", "prompt", "instructions")
_WORD = re.compile(r"[a-zA-Z0-9]{3,}")
# These begin JSON, markup or a character that may have been escaped, and so can't be found in the prompt.
_START_OF_QUOTATION = re.compile(r"[^ -~]|[\\\"{\[<]")


def message_for_record(error: HostlerError, request: Request | None) -> str:
    """Returns the client's message. A worker's words in it are cut off where they may begin to quote."""
    if error.quote_start is None:
        return error.text[:_LONGEST_MESSAGE]
    own_words = error.text[: error.quote_start]
    quote = error.text[error.quote_start :]
    # The words for output that can't be parsed quote the reply, which is not at hand to compare them with.
    kept = _before_quotation(quote, request) if request and error.code != "bad_output" else ""
    return own_words + (quote if kept == quote else f"{kept}[…]")


def _before_quotation(quote: str, request: Request) -> str:
    if request.size > _MOST_BYTES_TO_SEARCH:
        return ""
    plain = _START_OF_QUOTATION.split(quote[:_LONGEST_QUOTE], maxsplit=1)[0]
    contents = [[value for name, value in each.items() if name != "role"] for each in request.messages]
    fields = request.form.fields if request.form else request.other
    inputs = [value for name, value in fields.items() if name in _INPUT_FIELDS]
    sent = msgspec.json.encode([contents, request.prompt, request.tools, inputs])
    for word in _WORD.finditer(plain):
        if word[0].encode() in sent:
            return plain[: word.start()]
    return plain

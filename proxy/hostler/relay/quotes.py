"""Words an error for a request's record, which must hold nothing of the prompt or the reply."""

import re

import msgspec

from hostler_backends.protocol.request import Request

from ..errors import HostlerError

_LONGEST_MESSAGE = 500
_LONGEST_QUOTE = 200
_MOST_BYTES_TO_SEARCH = 2**20  # The search is on the event loop.
_INPUT_FIELDS = ("input", "input_extra", "suffix", "query", "documents", "content", "prompt", "instructions")
_WORD = re.compile(r"[a-zA-Z0-9]{3,}|[0-9]+")
# These begin JSON, markup, an escaped character or a piece of the reply, none of which can be found in the prompt.
_START_OF_QUOTATION = re.compile(r"[^ -~]|[\\\"{\[<:]")
# msgspec repeats a value that is not among a field's choices.
_REFUSED_VALUE = re.compile(r"(Invalid (?:enum )?value ).*", re.DOTALL)


def message_for_record(error: HostlerError, request: Request | None) -> str:
    """Returns the client's message. A worker's words in it are cut off where they may begin to quote."""
    if error.quote_start is None:
        return _REFUSED_VALUE.sub(r"\1[…]", error.text[:_LONGEST_MESSAGE])
    own_words = error.text[: error.quote_start]
    quote = error.text[error.quote_start :]
    # The reply is not at hand to compare the words with.
    kept = _before_quotation(quote, request) if request and not error.quotes_reply else ""
    return own_words + (quote if kept == quote else f"{kept}[…]")


def _before_quotation(quote: str, request: Request) -> str:
    if request.size > _MOST_BYTES_TO_SEARCH:
        return ""
    plain = _START_OF_QUOTATION.split(quote[:_LONGEST_QUOTE], maxsplit=1)[0]
    contents = [[value for name, value in each.items() if name != "role"] for each in request.messages]
    fields = request.form.fields if request.form else request.other
    inputs = [value for name, value in fields.items() if name in _INPUT_FIELDS]
    sent = msgspec.json.encode([contents, request.prompt, request.tools, request.stop, inputs]).lower()
    for word in _WORD.finditer(plain):
        if word[0].lower().encode() in sent:
            return plain[: word.start()]
    return plain

"""Reads the messages that the user types, with line editing."""

import sys

FENCE = '"""'  # It opens and closes a message of several lines.

_PROMPT = ">>> "
_CONTINUATION_PROMPT = "... "


def enable_editing() -> None:
    """Gives `input` the arrow keys and a history. The history is kept only in memory."""
    if not sys.stdout.isatty():
        return  # `input` then edits no lines, and loading readline may write an escape sequence into the pipe.
    import readline

    # Pasted lines then make one message. Python turns this off, and libedit ignores it.
    readline.parse_and_bind("set enable-bracketed-paste on")


def read_message() -> str:
    """Reads one line, or all the lines between two fences. It raises EOFError at Ctrl-D."""
    line = _read_line(_PROMPT)
    if not line.startswith(FENCE):
        return line
    message = line.removeprefix(FENCE)
    if FENCE in message.rstrip().removesuffix(FENCE):
        return line  # It only begins with a quotation, such as a docstring.
    while not message.rstrip().endswith(FENCE):
        message += f"\n{_read_line(_CONTINUATION_PROMPT)}"
    return message.rstrip().removesuffix(FENCE).strip("\n")


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    # `input` would write its prompt into the pipe, among the answers.
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()

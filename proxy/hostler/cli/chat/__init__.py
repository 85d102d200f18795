"""`hostler chat`: talks to a model in the terminal, or answers one prompt."""

import io
import sys
from argparse import Namespace
from urllib.parse import quote

from .. import CommandError
from ..remote import Remote
from ..temporary import running_or_temporary
from .reply import Reply, stream_reply
from .screen import Screen, harmless
from .session import Session


def run(arguments: Namespace) -> None:
    if sys.stdin is None:  # The shell has closed it.
        sys.stdin = io.StringIO()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    prompt = _single_prompt(arguments.prompt)
    try:
        with running_or_temporary(arguments, [arguments.model]) as remote:
            # A wrong name, address or key is reported before the user has typed a message.
            remote.call("GET", f"/v1/models/{quote(arguments.model, safe='', errors='replace')}", timeout=None)
            if prompt is None:
                Session(remote, arguments.model).run()
            else:
                _answer(remote, arguments.model, prompt)
    except CommandError as error:
        # An error may quote a worker's output.
        raise CommandError(harmless(str(error))) from None


def _single_prompt(words: list[str]) -> str | None:
    """Joins the command line's prompt and the piped input. It is None if the user is to be asked for messages."""
    is_piped = not sys.stdin.isatty()
    if not (words or is_piped):
        return None
    parts = [" ".join(words)]
    if is_piped:
        parts.append(sys.stdin.read().rstrip())
    prompt = "\n\n".join(part for part in parts if part.strip())
    if not prompt:
        raise CommandError("There is nothing to answer. Give a PROMPT, pipe some text in, or run it in a terminal.")
    return prompt


def _answer(remote: Remote, model: str, prompt: str) -> None:
    screen = Screen()
    reply = Reply()
    screen.show(stream_reply(remote, model, [{"role": "user", "content": prompt}], reply))
    screen.sum_up(reply)

"""A chat of many turns: its history, its commands, and what Ctrl-C does."""

import re
import signal
import sys

from hostler_backends.protocol.request import Json

from .. import CommandError
from ..remote import Remote
from .keyboard import FENCE, enable_editing, read_message
from .reply import ContextFull, Reply, stream_reply
from .screen import Screen

_HELP = f"""\
/clear        forget the conversation
/system TEXT  set the system prompt; without TEXT, remove it
/bye          leave, as Ctrl-D does
{FENCE}           begin or end a message of several lines
Ctrl-C        stop a reply, or drop what you have typed"""

_LEAVING = ("/bye", "/exit", "/quit")
_LIKE_A_COMMAND = re.compile(r"/[a-z]+")  # Anything else is a message, such as a path or Qwen's /no_think.


class Session:
    """Asks for messages and shows the replies, until the user leaves."""

    def __init__(self, remote: Remote, model: str) -> None:
        self._remote = remote
        self._model = model
        self._screen = Screen()
        self._system: list[Json] = []  # It has one message at most.
        self._history: list[Json] = []

    def run(self) -> None:
        # A temporary Hostler has made SIGTERM act like Ctrl-C, which doesn't end a chat.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        enable_editing()
        self._screen.note(f"Chatting with {self._model}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                message = read_message()
                if message.strip() in _LEAVING:
                    return
                self._take(message)
            except KeyboardInterrupt:
                self._screen.note("\nTo leave, press Ctrl-D or type /bye.")
            except EOFError:
                self._screen.note("")
                return

    def _take(self, message: str) -> None:
        """Carries out a command, or sends a message."""
        match message.strip().split(maxsplit=1):
            case []:
                return
            case ["/help" | "/?"]:
                self._screen.note(_HELP)
            case ["/clear"]:
                self._history = []
                self._screen.note("The conversation is forgotten.")
            case ["/system"]:
                self._system = []
                self._screen.note("The system prompt is removed.")
            case ["/system", text]:
                self._system = [{"role": "system", "content": text}]
                self._screen.note("The system prompt is set.")
            case [word] if _LIKE_A_COMMAND.fullmatch(word):
                self._screen.note(f"There is no command {word}. /help lists them.", "yellow")
            case _:
                self._send(message)
        self._screen.note("")

    def _send(self, message: str) -> None:
        """Shows the reply to a message. The history gains both, if any of the answer was shown."""
        question = {"role": "user", "content": message}
        messages = [*self._system, *self._history, question]
        reply = Reply()
        try:
            self._screen.show(stream_reply(self._remote, self._model, messages, reply))
        except KeyboardInterrupt:
            self._screen.note("[stopped]")
        except ContextFull as error:
            self._screen.note(f"{error}\n/clear begins a new conversation.", "red")
        except CommandError as error:
            self._screen.note(str(error), "red")
        else:
            self._screen.sum_up(reply)
        if reply.answer.strip():
            self._history += [question, reply.as_message()]

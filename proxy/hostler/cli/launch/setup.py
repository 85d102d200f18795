"""An agent's set-up as a value, which is either run or printed. So what `--print` shows is what would be run."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

NO_KEY = "unused"  # Agents insist on a key, even for a Hostler that has none.


class Blank(Enum):
    """What is filled in only when the agent starts. Each value is how a shell would fill it in."""

    KEY = f'"${{HOSTLER_API_KEY:-{NO_KEY}}}"'
    FILE = '"$file"'


Word = str | Blank


@dataclass(frozen=True)
class Setup:
    """How to start an agent."""

    environment: Mapping[str, Word]
    command: Sequence[Sequence[Word]]  # In groups, such as a flag and its value, which are printed on a line each.
    file: str = ""  # The text of the temporary file that `Blank.FILE` stands for.

    def with_arguments(self, arguments: Sequence[str]) -> "Setup":
        return replace(self, command=[*self.command, arguments]) if arguments else self


def as_shell_script(setup: Setup) -> str:
    """Writes a set-up as one command, which leaves no variables exported in the shell that runs it."""
    lines = [f"{name}={_quoted(value)}" for name, value in setup.environment.items()]
    program, *options = (" ".join(map(_quoted, group)) for group in setup.command)
    lines.append(program)
    lines += [f"  {option}" for option in options]
    command = " \\\n".join(lines)
    if not setup.file:
        return command
    return f"file=$(mktemp)\ncat > {Blank.FILE.value} <<'END'\n{setup.file}\nEND\n{command}"


def _quoted(word: Word) -> str:
    return word.value if isinstance(word, Blank) else shlex.quote(word)

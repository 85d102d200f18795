"""The command line's subcommands, flags and help text."""

import argparse
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TypeAlias

from ..config import Address
from ..durations import parse_duration

_Commands: TypeAlias = "argparse._SubParsersAction[ArgumentParser]"

_MAX_NUMBER = 2**24
_MAX_CONCURRENCY = 256


def parser() -> ArgumentParser:
    """Builds the parser for `hostler` and all its subcommands. The help lists them in the order given here."""
    top = ArgumentParser(
        "hostler",
        description="One endpoint over MLX and GGUF models.",
        epilog="It exits with 0 for success, 1 for a failure, 2 for wrong usage, "
        "and 3 for a service that isn't running.",
    )
    top.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_serve(commands)
    _add_command(commands, "check", "validate the config, and print what would be served")
    _add_command(commands, "models", "list what can be served, whether it fits, and what was skipped", json=True)
    _add_inspect(commands)
    _add_pull(commands)
    _add_rm(commands)
    _add_chat(commands)
    _add_launch(commands)
    _add_load_and_unload(commands)
    _add_pair_and_join(commands)
    _add_caches(commands)
    _add_bench(commands)
    _add_status(commands)
    _add_logs(commands)
    _add_history(commands)
    _add_service(commands)
    _add_command(commands, "doctor", "check the engines, the config, the port, the models and the service")
    _add_completion(commands)
    return top


def parse_arguments(words: list[str]) -> Namespace:
    """Parses a command line. For `launch`, all that follows `--` is kept as it is, in `agent_arguments`."""
    passed_on: list[str] = []
    # argparse can't do this: it would drop a second `--`, and refuse words that come after an option.
    if words[:1] == ["launch"] and "--" in words:
        end = words.index("--")
        passed_on = words[end + 1 :]
        words = words[:end]
    return parser().parse_args(words, Namespace(agent_arguments=passed_on))


def _add_command(
    commands: _Commands, name: str, summary: str, *, url: bool = False, json: bool = False
) -> ArgumentParser:
    """Adds a subcommand with `--config`, and with `--url` and `--json` if they are asked for."""
    sentence = f"{summary[0].upper()}{summary[1:]}."
    command = commands.add_parser(name, help=summary, description=sentence)
    command.add_argument(
        "--config", type=Path, metavar="FILE", help="default: $HOSTLER_CONFIG, else ~/.config/hostler/config.yaml"
    )
    if url:
        command.add_argument("--url", help="default: the config's `listen`. A key is read from $HOSTLER_API_KEY")
    if json:
        command.add_argument("--json", action="store_true", help="print JSON")
    return command


def _add_serve(commands: _Commands) -> None:
    serve = _add_command(commands, "serve", "serve the configured models and any SOURCEs")
    serve.add_argument("sources", nargs="*", metavar="SOURCE", help="a GGUF file, an MLX folder, or org/name[:QUANT]")
    serve.add_argument("--listen", type=_address, metavar="HOST:PORT", help="default: localhost:7420")
    serve.add_argument("--env-file", type=Path, metavar="FILE", help="read NAME=value lines into the environment")
    serve.add_argument("--log-file", type=Path, metavar="FILE", help="log there, and keep it under 10 MiB")


def _add_inspect(commands: _Commands) -> None:
    inspect = _add_command(
        commands, "inspect", "explain a model's quantisation and the memory that it needs", json=True
    )
    inspect.add_argument(
        "source", metavar="SOURCE", help="a GGUF file, an MLX folder, a downloaded repo or a model's name"
    )
    inspect.add_argument("--context", type=_number, metavar="N", help="default: what Hostler would choose")
    inspect.add_argument("--kv-bits", type=int, choices=(16, 8, 4), help="bits of the KV cache; default: 16")


def _add_pull(commands: _Commands) -> None:
    pull = _add_command(commands, "pull", "download a model from Hugging Face")
    pull.add_argument("repo", metavar="REPO[:QUANT]", help="such as unsloth/Qwen3-8B-GGUF:Q4_K_M")
    pull.add_argument("--force", action="store_true", help="download it even if no engine here can run it")


def _add_rm(commands: _Commands) -> None:
    rm = _add_command(commands, "rm", "delete a model that was downloaded from Hugging Face", url=True)
    rm.add_argument("model", metavar="MODEL", help="a name, perhaps with a selector, or REPO[:QUANT]")
    rm.add_argument("-y", "--yes", action="store_true", help="don't ask first")


def _add_chat(commands: _Commands) -> None:
    chat = _add_command(commands, "chat", "talk to a model in the terminal", url=True)
    chat.add_argument("model", metavar="MODEL", help="a name, perhaps with a selector, a GGUF file or an MLX folder")
    # With nargs="*", Python 3.11 would refuse a prompt that has a flag between it and the model.
    prompt = chat.add_argument(
        "prompt", nargs="+", default=[], metavar="PROMPT", help="answer this and any piped input, and exit"
    )
    prompt.required = False
    chat.usage = "%(prog)s [-h] [--config FILE] [--url URL] MODEL [PROMPT ...]"


def _add_launch(commands: _Commands) -> None:
    launch = _add_command(commands, "launch", "start a coding agent on a local model", url=True)
    launch.add_argument("agent", choices=("claude", "codex", "opencode", "aider"))
    launch.add_argument("--model", metavar="MODEL", help="default: the only suitable one, or the only loaded one")
    launch.add_argument("--print", action="store_true", help="only show the set-up, as a shell command")
    launch.epilog = "All that follows `--` is passed on to the agent, as in `hostler launch claude -- --continue`."


def _add_load_and_unload(commands: _Commands) -> None:
    load = _add_command(commands, "load", "start a model's worker now", url=True)
    load.add_argument("model", metavar="MODEL")
    unload = _add_command(commands, "unload", "let a model's workers finish, and stop them", url=True)
    unload.add_argument("model", metavar="MODEL")


def _add_pair_and_join(commands: _Commands) -> None:
    pair = _add_command(commands, "pair", "let another machine use this one's models", url=True)
    action = pair.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="show the paired machines")
    action.add_argument("--revoke", metavar="NAME", help="end the pairing with a machine")
    join = _add_command(commands, "join", "serve the models of the machine that printed a token", url=True)
    join.add_argument("token", nargs="+", metavar="TOKEN", help="from `hostler pair` on the other machine")
    join.add_argument("--name", metavar="NAME", help="what that machine is called here; default: its host name")


def _add_caches(commands: _Commands) -> None:
    caches = _add_command(commands, "caches", "show how much of the disk the saved conversations take")
    caches.add_argument("--clear", action="store_true", help="delete them")


def _add_bench(commands: _Commands) -> None:
    bench = _add_command(commands, "bench", "measure each variant of some models, or any OpenAI endpoint", json=True)
    bench.add_argument("models", nargs="+", metavar="MODEL", help="a name, perhaps with a selector, or a SOURCE")
    bench.add_argument("--url", help="measure this endpoint instead. A key is read from $HOSTLER_API_KEY")
    bench.add_argument("--prompt-tokens", type=_number, default=256, metavar="N", help="roughly; default: 256")
    bench.add_argument("--output-tokens", type=_number, metavar="N", help="at most; default: 64, or 256 with --tune")
    bench.add_argument("--rounds", type=_number, default=2, metavar="N", help="at each level; default: 2")
    bench.add_argument(
        "--concurrency",
        type=_concurrency_levels,
        metavar="N,...",
        help="requests at once; default: 1,2,4,8, or 1,4 with --tune",
    )
    bench.add_argument("--tune", action="store_true", help="find the fastest kind of speculation, and store it")


def _add_status(commands: _Commands) -> None:
    status = _add_command(commands, "status", "show a running Hostler's workers", url=True, json=True)
    status.add_argument("--watch", action="store_true", help="keep it up to date")


def _add_logs(commands: _Commands) -> None:
    logs = _add_command(commands, "logs", "show a running Hostler's latest log lines, and its workers'", url=True)
    logs.add_argument("model", nargs="?", metavar="MODEL", help="only this model's")
    logs.add_argument("-f", "--follow", action="store_true", help="go on showing new ones")


def _add_history(commands: _Commands) -> None:
    history = _add_command(
        commands, "history", "show who used what, what was slow, and what the caches saved", json=True
    )
    history.add_argument("--since", type=_duration, default="7d", metavar="DURATION", help="default: 7d")
    history.add_argument("--by", choices=("model", "key", "machine"), default="model", help="default: model")


def _add_service(commands: _Commands) -> None:
    service = _add_command(commands, "service", "run Hostler under launchd or systemd")
    service.add_argument("action", choices=("install", "uninstall", "restart", "status"))
    service.add_argument("--manager", choices=("launchd", "systemd"), help="default: this machine's")
    service.add_argument("--system", action="store_true", help="start at boot, not at login; needs sudo")
    service.add_argument("--print", action="store_true", help="only print the service's file")


def _add_completion(commands: _Commands) -> None:
    completion = commands.add_parser("completion", help="print a shell's completion script")
    completion.add_argument("shell", choices=("bash", "zsh"))


def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _duration(text: str) -> float:
    seconds = parse_duration(text.strip())
    if seconds is None or text.strip().isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a duration. Write it like 90m, 12h, 7d or forever.")
    return seconds


def _number(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= _MAX_NUMBER):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def _concurrency_levels(text: str) -> list[int]:
    """Reads numbers separated by commas, and returns them in rising order without repeats."""
    levels = {_number(part.strip()) for part in text.split(",")}
    if max(levels) > _MAX_CONCURRENCY:
        raise ArgumentTypeError(f"more than {_MAX_CONCURRENCY} at once would only fill the queue.")
    return sorted(levels)


class _PrintVersion(argparse.Action):
    """The action of `--version`. Unlike argparse's own, it looks the version up only when it is asked for."""

    def __call__(self, parser: ArgumentParser, *args: object, **kwargs: object) -> None:
        from importlib.metadata import version

        print(f"hostler {version('hostler')}")
        parser.exit()

"""`hostler launch`: runs a coding agent on a model of Hostler's, without changing any of the agent's own files."""

import shutil
import sys
from argparse import Namespace

from ...logs import printable
from .. import CommandError
from ..remote import Remote
from .agents import AGENTS
from .choice import choose_model, describe_model, load_model, warnings_for
from .running import run_agent
from .setup import as_shell_script
from .sharing import shared_hostler


def run(arguments: Namespace) -> int:
    agent = AGENTS[arguments.agent]
    if not arguments.print and shutil.which(arguments.agent) is None:
        raise CommandError(f"`{arguments.agent}` is not on PATH. Install {agent.name} with `{agent.install}`.")
    remote = Remote(arguments)
    with shared_hostler(remote, arguments.config, may_start=arguments.url is None) as is_started_here:
        name = arguments.model or choose_model(remote, agent)
        target = describe_model(remote, agent, name)
        for warning in warnings_for(agent, target):
            _say(f"Warning: {warning}")
        setup = agent.set_up(target).with_arguments(arguments.agent_arguments)
        if arguments.print:
            print(as_shell_script(setup))
            if remote.key and not arguments.shell_environment.get("HOSTLER_API_KEY"):
                _say("The key is not printed. Set HOSTLER_API_KEY to it before you use this.")
            if is_started_here:
                _say("No Hostler is running. Start one with `hostler serve` before you use this.")
            return 0
        if is_started_here:
            _say(f"Started Hostler at {remote.url}. It stops when the last launched agent has ended.")
        load_model(remote, name)
        return run_agent(setup, arguments.shell_environment, remote.url, remote.key)


def _say(sentence: str) -> None:
    print(printable(sentence), file=sys.stderr)

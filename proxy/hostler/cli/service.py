"""`hostler service`: installs, removes, restarts or reports on Hostler's launchd or systemd service."""

import os
import pwd
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..budget import Budget
from ..config import ConfigError, Settings, config_file, load_settings, usual_config
from ..config.variables import variables_file, write_variables
from ..inventory.assembly import Assembly
from ..logs import printable
from ..service.launch import Launch, plain_variables, private_variables
from ..service.launchd import Launchd
from ..service.manager import Manager
from ..service.managers import MANAGERS, NATIVE
from ..service.privacy import privacy_warnings
from ..web.listen import check_exposure
from . import CommandError

NOT_RUNNING = 3  # the exit status that init scripts and systemctl use
_EXIT_STATUS_IF_NOT_INSTALLED = {"status": NOT_RUNNING, "uninstall": 0, "restart": 1}

_MAX_DRAIN_SECONDS = 86400
_SAVE_AND_STOP_SECONDS = 15  # the time that Hostler gets after draining, to save caches and stop its workers


def run(arguments: Namespace) -> int:
    """Carries out the action, and returns the exit status."""
    # Under sudo, a system-wide service still runs as the user who has the models.
    sudo_user = None
    if arguments.system and "SUDO_USER" in os.environ:
        sudo_user = pwd.getpwnam(os.environ["SUDO_USER"])
    home = Path(sudo_user.pw_dir) if sudo_user else Path.home()
    manager = MANAGERS[arguments.manager or NATIVE](system=arguments.system, home=home)
    _check_flags(arguments)

    try:
        if arguments.action == "install":
            _install(manager, arguments, sudo_user or pwd.getpwuid(os.getuid()))
            return 0
        if not manager.file.exists():
            _report_not_installed(manager)
            return _EXIT_STATUS_IF_NOT_INSTALLED[arguments.action]
        if arguments.action == "uninstall":
            _uninstall(manager)
            return 0
    except OSError as error:
        raise CommandError(f"{error.filename}: {error.strerror}.") from None

    if arguments.action == "restart":
        manager.restart()
    running, description = manager.state()
    print(f"{manager.file}: {description}")
    if arguments.action == "status" and not running:
        return NOT_RUNNING
    return 0


def _check_flags(arguments: Namespace) -> None:
    if arguments.print and arguments.action != "install":
        raise CommandError("--print goes only with `install`.")
    only_reads = arguments.action == "status" or arguments.print
    if arguments.system and not only_reads and os.getuid() != 0:
        raise CommandError('--system needs root. Run: sudo -E env "PATH=$PATH" hostler service ... --system')


def _report_not_installed(manager: Manager) -> None:
    """Says that the service is not installed, and points to the user's or system-wide one if that is there instead."""
    other_file = replace(manager, system=not manager.system).file
    if not other_file.exists():
        fix = "Run `hostler service install`."
    elif manager.system:
        fix = f"{other_file} is there: leave out --system."
    else:
        fix = f"{other_file} is there: add --system."
    print(f"There is no {manager.file}. {fix}")


def _uninstall(manager: Manager) -> None:
    try:
        manager.stop()
    except ConfigError as error:
        print(f"It could not be stopped, if it ran: {error}", file=sys.stderr)
    manager.file.unlink()
    print(f"Removed {manager.file}. Your config, models, saved caches and {variables_file(manager.home)} stay.")


def _install(manager: Manager, arguments: Namespace, user: pwd.struct_passwd) -> None:
    """Writes the service's file and its env file, and starts it. With `--print`, it only prints the service's file."""
    config = _find_config(arguments, manager.home)
    # The config is checked now, because a service with a bad one would only restart again and again.
    settings = load_settings(config)
    check_exposure(settings)
    definition = manager.render(_launch(manager, config, settings, user))
    if isinstance(manager, Launchd):
        _warn_of_protected_folders(settings, manager.home)
    if arguments.print:
        print(definition, end="")
        return

    is_new = not manager.file.exists()
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    manager.file.write_text(definition)
    manager.file.chmod(0o644)
    env_file = variables_file(manager.home)
    for file in (env_file, *manager.required_files()):
        _create_for(user, file)
    write_variables(env_file, private_variables(config or usual_config(manager.home)))

    _start(manager, is_new)
    print(f"Wrote {manager.file}, and asked for its start on http://{settings.listen.for_clients}.")
    print(f"`hostler service status` says whether it runs, and {manager.log} has its log.")
    print(f"Its private variables are in {env_file}.")


def _warn_of_protected_folders(settings: Settings, home: Path) -> None:
    catalog = Assembly(settings, Budget.of(settings.memory)).catalog()
    for warning in privacy_warnings(settings, catalog, home):
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def _find_config(arguments: Namespace, home: Path) -> Path | None:
    """Returns the absolute path of the config that the service is to use, or None if there is no config."""
    file = arguments.config or os.environ.get("HOSTLER_CONFIG")
    if not file:
        file = usual_config(home)
        if not file.exists():
            return None
    return config_file(Path(file)).absolute()


def _launch(manager: Manager, config: Path | None, settings: Settings, user: pwd.struct_passwd) -> Launch:
    """Describes how the service manager is to run `hostler serve`."""
    command = [sys.executable, "-P", "-m", "hostler", "serve", "--env-file", str(variables_file(manager.home))]
    if config:
        command += ["--config", str(config)]
    environment = plain_variables()
    if manager.system:
        environment["HOME"] = str(manager.home)
    drain_seconds = int(min(settings.drain_timeout, _MAX_DRAIN_SECONDS))
    return Launch(
        command=tuple(command),
        environment=environment,
        stop_seconds=drain_seconds + _SAVE_AND_STOP_SECONDS,
        home=manager.home,
        user=user.pw_name if manager.system else None,
    )


def _start(manager: Manager, is_new: bool) -> None:
    """Starts the service that was just installed. A new one that fails to start is removed again."""
    try:
        manager.start()
    except ConfigError as error:
        if is_new:
            with suppress(ConfigError):
                manager.stop()  # Otherwise it would stay enabled.
            manager.file.unlink()
        fix = f"Stop any Hostler that has the port, and see {manager.log}."
        if not manager.system:
            fix += " Without a login session, use --system."
        raise CommandError(f"{error}\n{fix}") from None


def _create_for(user: pwd.struct_passwd, file: Path) -> None:
    """Creates a private file and its folders, where they are missing. Under sudo, they are given to `user`."""
    for path in (*reversed(file.parents), file):
        if path.exists():
            continue
        if path == file:
            path.touch(0o600)
        else:
            path.mkdir()
        if os.getuid() != user.pw_uid:
            os.chown(path, user.pw_uid, user.pw_gid)

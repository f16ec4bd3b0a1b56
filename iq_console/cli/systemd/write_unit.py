"""`iq-console systemd` writes a service unit that runs `serve` with the flags given to it."""

import inspect
import json
import os
import pwd
import re
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from platformdirs import user_config_path
from typer import Context, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_line, print_message
from iq_console.cli.server.first_run import install_what_is_missing
from iq_console.cli.server.serve_options import apply_config, server_options
from iq_console.cli.state_dir_from_config import read_state_dir_and_db
from iq_console.cli.systemd.command_line import absolute, entry_point, serving_flags
from iq_console.cli.systemd.environment import is_secret, service_environment
from iq_console.cli.systemd.start_check import (
    FIRST_UNPRIVILEGED_PORT,
    check_as_service,
    check_here,
)
from iq_console.cli.systemd.unit_file import Unit, format_environment_file, format_unit
from iq_console.server.state_dir_lock import lock_holder
from scheduler import deferred_install
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error

if TYPE_CHECKING:
    from iq_console.server.options import ServerOptions

_DEFAULT_FILE = "inferqueue.service"
_UNIT_FILE_NAME = re.compile(r"\w[\w.-]{0,200}\.service", re.ASCII)


@opt.with_options_of(server_options)
def systemd(
    build: Callable[..., "ServerOptions"],
    context: Context,
    output: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="The unit's file, which names the service, or a folder for it. With -, print it.",
        ),
    ] = Path(_DEFAULT_FILE),
    user: Annotated[
        str | None, Option(metavar="NAME", help="The user who runs the server. [default: you]")
    ] = None,
    user_unit: Annotated[
        bool,
        Option("--user-unit", help="Write a unit for `systemctl --user`, which needs no root."),
    ] = False,
    force: Annotated[bool, Option("--force", help="Replace the files if they exist.")] = False,
    check: Annotated[bool, Option("--check", hidden=True)] = False,
) -> None:
    """Write a systemd unit that serves with these flags.

    This takes every flag of `serve`. It checks that the server could start, and says how to
    install the unit. The variables that the server reads, such as OLLAMA_MODELS and HF_HOME, are
    taken from this shell. Secret ones go in a second file, which only its owner can read.
    """
    options = apply_config(build, context)
    if check:  # This is the process that `check_as_service` has started.
        check_here(options)
        return
    account = _find_account(user, user_unit)
    path = None if str(output) == "-" else _unit_path(output)
    installed = _installed_path(path or Path(_DEFAULT_FILE), user_unit)
    unit = _describe_unit(options, context, account, user_unit, installed)
    files = {".service": format_unit(unit)}
    if unit.secrets:
        files[".env"] = format_environment_file(unit.secrets)
        if path is None:
            names = ", ".join(unit.secrets)
            raise InferQueueError(f"{names} must go in a private file. Give --output a file.")
    install_what_is_missing(options)  # The unit's user may be unable to write to the environment.
    if options.predictor != "prompt-length":
        deferred_install.install_now("predictor")
    check_as_service(unit, account)
    if account.pw_uid == 0 and user is None and not user_unit:
        print_message("Warning: the server would run as root. --user NAME chooses another user.")
    if options.config_file:
        _warn_if_config_misleads(options.config_file, unit.state_dir)
    if path is None:
        print(files[".service"], end="")
        return
    _write_files({path.with_suffix(suffix): text for suffix, text in files.items()}, force)
    print_line(f"Wrote {path}, which serves as {account.pw_name} from {unit.state_dir}.")
    if unit.environment:
        print_line(f"It sets {', '.join(unit.environment)}.")
    if unit.secrets:
        print_line(f"Wrote {path.with_suffix('.env')}, private, with {', '.join(unit.secrets)}.")
    _print_next_steps(unit, path, installed)


def _find_account(name: str | None, user_unit: bool) -> pwd.struct_passwd:
    try:
        account = pwd.getpwuid(os.geteuid()) if name is None else pwd.getpwnam(name)
    except KeyError:
        name = name or "inferqueue"
        raise InferQueueError(
            f"The user {name[:64]!r} does not exist. Give another --user, or make it with "
            f"`sudo useradd --system {shlex.quote(name[:64])}`."
        ) from None
    if account.pw_uid != os.geteuid():
        if user_unit:
            raise InferQueueError(f"A user unit runs as its owner. Run this as {name}.")
        if os.geteuid():
            raise InferQueueError(
                f"Only root can check that {name} could start the server. Run this with sudo."
            )
    return account


def _unit_path(output: Path) -> Path:
    path = absolute(output)
    if path.is_dir():
        return path / _DEFAULT_FILE
    if not _UNIT_FILE_NAME.fullmatch(path.name):
        raise InferQueueError(
            f"systemd does not take {path.name!r} as a service's name. Give --output a name of "
            f"letters, digits and - _ . that ends as {_DEFAULT_FILE} does."
        )
    return path


def _installed_path(path: Path, user_unit: bool) -> Path:
    """Returns where the unit belongs, which is where it is written if systemd looks there."""
    if path.parent.match("systemd/user" if user_unit else "systemd/system"):
        return path
    config_home = user_config_path() if user_unit else Path("/etc")
    return config_home / "systemd" / ("user" if user_unit else "system") / path.name


def _describe_unit(
    options: "ServerOptions",
    context: Context,
    account: pwd.struct_passwd,
    user_unit: bool,
    installed: Path,
) -> Unit:
    name = installed.stem
    is_same_user = account.pw_uid == os.geteuid()
    variables = service_environment(os.environ, is_same_user)
    if options.db and "db" in options.command_line_flags:
        variables["INFERQUEUE_DB"] = options.db  # Any user can read a command line.
    home = absolute(Path.home()) if is_same_user else Path(account.pw_dir)
    if home != Path(account.pw_dir):  # Ollama's store and the model cache are found by it.
        variables["HOME"] = str(home)
    if not is_same_user:
        variables |= _own_store_variable(options)
    has_cache = "XDG_CACHE_HOME" in variables or (
        home.is_dir() and home.stat().st_uid == account.pw_uid
    )
    cache_directory = "" if has_cache or user_unit else name
    if cache_directory:
        variables["XDG_CACHE_HOME"] = f"/var/cache/{name}"
    secrets = {key: value for key, value in variables.items() if is_secret(key, value)}

    serving_parameters = inspect.signature(server_options).parameters.keys()
    flags = serving_flags(context, serving_parameters - {"db", "state_dir"})
    state_dir = absolute(options.state_dir)
    is_typed = "state_dir" in options.command_line_flags
    if options.config_file and not is_typed and read_state_dir_and_db(options.config_file)[0]:
        # The config alone names the directory, so that `--config` always finds the server.
        locator = ["--config", str(absolute(options.config_file))]
    else:
        if not (is_typed or is_same_user):
            state_dir = Path("/var/lib", name)
        locator = ["--state-dir", str(state_dir)]
        flags += locator

    has_privileged_port = 0 < (options.port or 0) < FIRST_UNPRIVILEGED_PORT and account.pw_uid > 0
    if has_privileged_port and user_unit:
        raise InferQueueError(
            f"A user unit cannot listen on port {options.port}. Give a --port of "
            f"{FIRST_UNPRIVILEGED_PORT} or more, or leave out --user-unit."
        )
    is_standard_place = not user_unit and state_dir == Path("/var/lib", name)
    return Unit(
        user=None if user_unit else account.pw_name,
        program=entry_point(),
        flags=flags,
        locator=locator,
        state_dir=state_dir,
        environment={key: value for key, value in variables.items() if key not in secrets},
        secrets=secrets,
        secrets_file=installed.with_suffix(".env"),
        state_directory=name if is_standard_place else "",
        cache_directory=cache_directory,
        has_privileged_port=has_privileged_port,
        drain_s=options.drain_s,
    )


def _own_store_variable(options: "ServerOptions") -> dict[str, str]:
    """Returns the variable that leads another user to the Ollama store in this user's home."""
    from scheduler.models.sources.ollama_store import AUTO, manifests_by_name, store_dirs

    if options.ollama_store != AUTO or os.environ.get("OLLAMA_MODELS"):
        return {}
    own, *shared = map(str, store_dirs(AUTO))
    if not manifests_by_name(own):
        return {}
    if any(map(manifests_by_name, shared)):
        print_message(f"Warning: the unit serves the system's Ollama store, but not {own}.")
        return {}
    return {"OLLAMA_MODELS": own}


def _write_files(texts: Mapping[Path, str], force: bool) -> None:
    existing = [str(path) for path in texts if os.path.lexists(path)]
    if existing and not force:
        raise InferQueueError(
            f"Nothing was written, so as not to replace {' and '.join(existing)}. Give --force, or "
            "another --output."
        )
    for path, text in texts.items():
        mode = 0o644 if path.suffix == ".service" else 0o600
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # An old file would keep its mode, which may be too open.
            with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
                file.write(text.encode())
        except OSError as error:
            raise InferQueueError(
                f"Cannot write {path}: {describe_os_error(error)}. Give another --output."
            ) from None


def _warn_if_config_misleads(config: Path, state_dir: Path) -> None:
    """Warns if `--config` would send the other commands to another state directory."""
    if absolute(opt.resolve_state_dir(read_state_dir_and_db(config)[0])) != state_dir:
        print_message(
            f"Warning: other commands will not find this server by --config. Write state_dir = "
            f"{json.dumps(str(state_dir), ensure_ascii=False)} under [server] in {config}."
        )


def _print_next_steps(unit: Unit, path: Path, installed: Path) -> None:
    is_root = os.geteuid() == 0
    is_root_shell = is_root and "SUDO_USER" not in os.environ
    sudo = [] if unit.user is None or is_root_shell else ["sudo"]
    as_now = sudo if is_root else []  # This runs a step as the user who runs this command.
    systemctl = [*sudo, "systemctl", *(["--user"] if unit.user is None else [])]
    is_replacing = path != installed and installed.exists()
    steps = []
    if path != installed:
        steps.append([*sudo, "install", "-D", "-m", "644", str(path), str(installed)])
        if unit.secrets:
            secrets = str(path.with_suffix(".env"))
            steps.append([*sudo, "install", "-m", "600", secrets, str(unit.secrets_file)])
            steps.append([*as_now, "rm", secrets])
    if unit.user is None:
        steps.append(["loginctl", "enable-linger"])  # Without this, it stops at logout.
    steps.append([*systemctl, "daemon-reload"])
    # A running server has the state directory's lock, whether or not systemd has started it.
    if lock_holder(unit.state_dir):
        steps.append([*as_now, *unit.program, "stop", *unit.locator])
    steps.append([*systemctl, "enable", "--now", installed.stem])
    steps.append([*as_now, *unit.program, "status", *unit.locator])
    print_line(f"To start it{f', in place of {installed}' if is_replacing else ''}, run:")
    for step in steps:
        print_line(f"  {shlex.join(step)}")

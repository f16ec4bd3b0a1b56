"""Checks that a unit's server could start, in a process that is set up as systemd would do it.

That process has the service's user, environment and working directory. So it also finds what works
only in the operator's shell, such as a Python or a model in a home folder that is closed to others.
It loads and downloads no model.
"""

import os
import pwd
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iq_console.cli.output import print_message
from iq_console.cli.systemd.unit_file import Unit
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error

if TYPE_CHECKING:
    from iq_console.server.options import ServerOptions
    from scheduler.serving.registry.catalog import ModelSpec

FIRST_UNPRIVILEGED_PORT = 1024
_SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIMEOUT_S = 120.0


def check_as_service(unit: Unit, user: pwd.struct_passwd) -> None:
    """Runs `check_here` in a process like the unit's. Its error is raised, and warnings shown."""
    command = [*unit.program, "systemd", "--check", *unit.flags]
    identity: dict[str, Any] = {}
    if user.pw_uid != os.geteuid():
        groups = os.getgrouplist(user.pw_name, user.pw_gid)
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
    basics = {"PATH": _SYSTEMD_PATH, "HOME": user.pw_dir, "USER": user.pw_name, "LANG": "C.UTF-8"}
    if unit.state_directory:
        basics["STATE_DIRECTORY"] = str(unit.state_dir)
    refusal = f"No unit was written, since a start-up check failed. It ran as {user.pw_name}."
    try:
        result = subprocess.run(
            command,
            cwd="/",
            env={**basics, **unit.environment, **unit.secrets},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            **identity,
        )
    except OSError as error:
        raise InferQueueError(
            f"{refusal} {describe_os_error(error)}: {command[0]}, or the Python that it runs. "
            "Install both where that user can read them, such as under /opt, or give another "
            "--user."
        ) from None
    except subprocess.TimeoutExpired:
        raise InferQueueError(
            f"{refusal} Its checks took over {_TIMEOUT_S:g} s. See whether a disk hangs."
        ) from None
    if result.returncode:
        _, marker, message = f"\n{result.stderr}".rpartition("\nError: ")
        cause = message if marker else result.stderr.strip().rpartition("\n")[2]
        if "is not readable" in cause:  # `key` makes a config that only its maker can read.
            cause += f" Let {user.pw_name} read it, as `chown {user.pw_name} FILE` does."
        raise InferQueueError(f"{refusal} {' '.join(cause.split())}")
    for line in result.stderr.splitlines():
        print_message(line)


def check_here(options: "ServerOptions") -> None:
    """Raises if a server with these options could not start in this process."""
    from iq_console.cli.server.doctor_checks import check_state_dir
    from iq_console.server.startup_checks import check_options

    if options.record:
        raise InferQueueError(
            "--record needs a new file at each start, and a unit is started again and again. Leave "
            "it out, since the state directory has the recordings."
        )
    model_specs = check_options(options, print_message).model_specs
    if why := options.upstream_watcher.why_none_has_answered(options.upstreams.whole):
        print_message(f"Warning: the unit cannot start while this lasts. {why}")
    if local_specs := [spec for spec in model_specs if not spec.upstreams]:
        _check_default_model(local_specs)
        _warn_of_closed_gpus()
    if "STATE_DIRECTORY" not in os.environ:  # Otherwise systemd makes it, for this user.
        check_state_dir(options.state_dir)
    if options.port is not None:
        _check_address(options, options.port)


def _check_default_model(specs: Sequence["ModelSpec"]) -> None:
    """Checks the files of the one model without which the server does not start.

    That is the first local one that the operator lists, or else any model of Ollama's store.
    """
    from scheduler.models.sources.pull import check_name

    first = specs[0]
    candidates = specs if first.can_wait else [first]
    errors = [spec.store_entry.error if spec.store_entry else "" for spec in candidates]
    if all(errors):
        raise InferQueueError(f"{first.label}: {errors[0]}")
    if first.store_entry is None:
        check_name(first.engine.model)
    check_name(first.engine.draft)
    for path in filter(None, (first.engine.mmproj, first.engine.chat_template)):
        path.expanduser().open("rb").close()


def _warn_of_closed_gpus() -> None:
    """Warns if this user may not open a GPU, which a new system user often may not."""
    for device in (*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev/dri").glob("renderD*")):
        if not os.access(device, os.R_OK | os.W_OK):
            user = pwd.getpwuid(os.geteuid()).pw_name
            print_message(
                f"Warning: {user} may not open {device}, so the server may fall back on the CPU. "
                f"Add {user} to that file's group, as `sudo usermod -aG render {user}` does."
            )
            return


def _check_address(options: "ServerOptions", port: int) -> None:
    from iq_console.api.http_server import bind_socket
    from iq_console.cli.server.doctor_checks import check_port

    bind_socket(options.host, 0).close()
    if port >= FIRST_UNPRIVILEGED_PORT or os.geteuid() == 0:
        try:
            check_port(options.host, port, options.state_dir)
        except InferQueueError as error:  # The unit may be meant to replace what has the port.
            print_message(f"Warning: the unit cannot start while this lasts. {error}")

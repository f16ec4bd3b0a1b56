"""The commands that look at a server in another process, or at a recording."""

import locale
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import recordings
from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_message
from iq_console.server import commands, terminal_detach

if TYPE_CHECKING:
    from iq_console.screen.state.event_sources import ReplaySource
    from iq_console.screen.state.ui_state import Role


def open_console(
    role: "Role",
    link: commands.ServerLink | None,
    player: "ReplaySource | None",
    state_dir: Path,
    ascii: bool,
    read_only: bool = False,
) -> str:
    """Returns how it ended: detach, gone, quit, hangup or crash."""
    from iq_console.screen.app import ConsoleApp
    from iq_console.screen.state.event_sources import LiveSource
    from iq_console.screen.state.ui_state import UiState

    asked = os.environ.get("LC_ALL") or locale.getencoding()
    ascii = ascii or "utf" not in asked.lower() or "utf" not in sys.stdout.encoding.lower()
    live = LiveSource(link, hides_text=read_only) if link else None
    app = ConsoleApp(UiState(role, live, player, read_only, state_dir / "recordings"), ascii)
    hangup = terminal_detach.HangupWatcher(lambda: app.call_later(app.exit))
    own_stderr, sys.__stderr__ = sys.__stderr__, terminal_detach.ErrorIgnoringStream(1, "utf-8")  # type: ignore[misc,assignment]
    try:
        parting = app.run()
    except OSError:  # the terminal went while it was being put back
        parting = None
    finally:
        sys.__stderr__ = own_stderr  # type: ignore[misc]
        app.what_if_runner.close()
    return "hangup" if hangup.happened else parting or "crash"


def attach(
    state_dir: opt.StateDir = None,
    ascii: opt.Ascii = False,
    read_only: Annotated[
        bool, Option("--read-only", help="For a screen that others see: no controls and no text.")
    ] = False,
) -> None:
    """Open the console on a running server. Here q only detaches."""
    from iq_console.server.control_socket import SocketLink

    state_dir = opt.resolve_state_dir(state_dir)
    link = SocketLink(state_dir)
    terminal_detach.require_terminal("`iq-console report` summarises a recording without one.")
    parting = open_console("attached", link, None, state_dir, ascii, read_only)
    print_message("The server has stopped." if parting == "gone" else "Detached. Serving goes on.")


def stop(
    state_dir: opt.StateDir = None,
    drain: Annotated[
        float | None,
        Option(
            min=0,
            callback=opt.check_finite,
            help="Seconds for what is in flight. [the server's --drain]",
        ),
    ] = None,
) -> None:
    """Drain a running server, and wait until it has ended."""
    from iq_console.server.control_socket import SocketLink, wait_until_unlocked

    state_dir = opt.resolve_state_dir(state_dir)
    link = SocketLink(state_dir)
    link.send(commands.Stop(drain))
    wait_until_unlocked(state_dir, link)
    print_message("Stopped.")


def replay(
    recording: Annotated[
        Path | None, Argument(help="A file, or a bundled one's name. [offers a choice]")
    ] = None,
    state_dir: opt.StateDir = None,
    ascii: opt.Ascii = False,
) -> None:
    """Play a recording in the console. It needs no model."""
    from iq_console.screen.state.event_sources import ReplaySource

    player = ReplaySource(recordings.find(recording)) if recording else None
    names = ", ".join(path.stem for path in recordings.bundled())
    terminal_detach.require_terminal(
        f"`iq-console report` summarises a recording without one. Bundled: {names}."
    )
    open_console("replay", None, player, opt.resolve_state_dir(state_dir), ascii)
    if player is not None and player.recording.warning:
        print_message(player.recording.warning)

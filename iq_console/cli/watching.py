"""The commands that look at a server in another process, or at a recording."""

import locale
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import recordings
from iq_console.cli import options as opt
from iq_console.cli.output import tell
from iq_console.server import commands, terminal

if TYPE_CHECKING:
    from iq_console.screen.desk import Role
    from iq_console.screen.sources import Player


def open_console(
    role: "Role",
    link: commands.Link | None,
    player: "Player | None",
    state_dir: Path,
    ascii: bool,
    read_only: bool = False,
) -> str:
    """Returns how it ended: detach, gone, quit, hangup or crash."""
    from iq_console.screen.app import Console
    from iq_console.screen.desk import Desk
    from iq_console.screen.sources import Live

    asked = os.environ.get("LC_ALL") or locale.getencoding()
    ascii = ascii or "utf" not in asked.lower() or "utf" not in sys.stdout.encoding.lower()
    live = Live(link, hides_text=read_only) if link else None
    app = Console(Desk(role, live, player, read_only, state_dir / "recordings"), ascii)
    hangup = terminal.HangupWatch(lambda: app.call_later(app.exit))
    own_stderr, sys.__stderr__ = sys.__stderr__, terminal.Forgiving(1, "utf-8")  # type: ignore[misc,assignment]
    try:
        parting = app.run()
    except OSError:  # the terminal went while it was being put back
        parting = None
    finally:
        sys.__stderr__ = own_stderr  # type: ignore[misc]
        app.analyst.close()
    return "hangup" if hangup.happened else parting or "crash"


def attach(
    state_dir: opt.StateDir = None,
    ascii: opt.Ascii = False,
    read_only: Annotated[
        bool, Option("--read-only", help="For a screen that others see: no controls and no text.")
    ] = False,
) -> None:
    """Open the console on a running server. Here q only detaches."""
    from iq_console.server.control import SocketLink

    state_dir = opt.state_dir_of(state_dir)
    link = SocketLink(state_dir)
    terminal.require_terminal("`iq-console report` summarises a recording without one.")
    parting = open_console("attached", link, None, state_dir, ascii, read_only)
    tell("The server has stopped." if parting == "gone" else "Detached. Serving goes on.")


def stop(
    state_dir: opt.StateDir = None,
    drain: Annotated[
        float | None,
        Option(
            min=0, callback=opt.finite, help="Seconds for what is in flight. [the server's --drain]"
        ),
    ] = None,
) -> None:
    """Drain a running server, and wait until it has ended."""
    from iq_console.server.control import SocketLink, wait_until_free

    state_dir = opt.state_dir_of(state_dir)
    link = SocketLink(state_dir)
    link.send(commands.Stop(drain))
    wait_until_free(state_dir, link)
    tell("Stopped.")


def replay(
    recording: Annotated[
        Path | None, Argument(help="A file, or a bundled one's name. [offers a choice]")
    ] = None,
    state_dir: opt.StateDir = None,
    ascii: opt.Ascii = False,
) -> None:
    """Play a recording in the console. It needs no model."""
    from iq_console.screen.sources import Player

    player = Player(recordings.find(recording)) if recording else None
    names = ", ".join(path.stem for path in recordings.bundled())
    terminal.require_terminal(
        f"`iq-console report` summarises a recording without one. Bundled: {names}."
    )
    open_console("replay", None, player, opt.state_dir_of(state_dir), ascii)
    if player is not None and player.tape.problem:
        tell(player.tape.problem)

"""Saves the operator's choices in `choices.json`, so that they survive a restart of the server."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from iq_console.server.options import ServerOptions
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from scheduler.errors import InferQueueError
from scheduler.file_utils import atomic_write, describe_os_error
from scheduler.policies import LIVE

_FORMAT = 1


class SavedChoices(Struct, omit_defaults=True):
    """The contents of `choices.json`."""

    format: int
    # The policy and dial that the operator chose on the screen, if any.
    policy: str | None = None
    dial: Annotated[float, Meta(ge=MIN_DIAL, le=MAX_DIAL)] | None = None
    # The config's own policy and dial, at the time when the screen's choice overrode each.
    overruled: dict[str, Any] = {}
    held_tenants: tuple[str, ...] = ()
    keyed_config: str = ""  # The path of a config file that has had API keys.


class ChoicesFile:
    """Reads and writes a state directory's `choices.json`.

    For the policy and the dial, a flag overrides the choice made on the screen. That choice
    overrides the config file, until the same setting is edited there.
    """

    def __init__(self, state_dir: Path) -> None:
        self.choices = SavedChoices(_FORMAT)
        self.read_error = ""  # A damaged file is only reported, and the server starts without it.
        self._path = state_dir / "choices.json"
        try:
            self.choices = self._read()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            self.read_error = (
                f"{self._path} cannot be read ({error}), so earlier choices are not kept."
            )

    def _read(self) -> SavedChoices:
        fields = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Any])
        if isinstance(fields.get("format"), int) and fields["format"] > _FORMAT:
            raise InferQueueError(f"{self._path} is from a newer InferQueue. Upgrade to use it.")
        return msgspec.convert(fields, SavedChoices)

    def overrides(self, options: ServerOptions) -> dict[str, Any]:
        """Returns the saved policy and dial by name, less any that a flag or an edit overrides."""
        saved = {
            "policy": self.choices.policy if self.choices.policy in LIVE else None,
            "dial": self.choices.dial,
        }
        return {
            name: value
            for name, value in saved.items()
            if value
            and name not in options.command_line_flags
            and not self._was_edited(name, options)
        }

    def _was_edited(self, name: str, options: ServerOptions) -> bool:
        return options.config.server.get(name) != self.choices.overruled.get(name)

    def save_override(self, name: str, value: object, options: ServerOptions) -> None:
        """Saves the operator's choice of "policy" or "dial", with the config value it overrides."""
        overruled = self.choices.overruled | {name: options.config.server.get(name)}
        self.save(overruled=overruled, **{name: value})

    def drop_stale_overrides(self, options: ServerOptions) -> None:
        """Forgets a saved policy or dial that the config has changed, even if it changes back."""
        self.save(**{name: None for name in ("policy", "dial") if self._was_edited(name, options)})

    def config_has_had_keys(self, config_file: Path) -> bool:
        """Returns whether a server on this state directory has seen API keys in this config."""
        return self.choices.keyed_config == str(config_file.resolve())

    def note_config_has_keys(self, config_file: Path) -> None:
        self.save(keyed_config=str(config_file.resolve()))

    def save(self, **changes: Any) -> None:
        """Changes fields of `choices`, and writes the file. They hold even if the write fails."""
        choices = msgspec.structs.replace(self.choices, **changes)
        if choices == self.choices:
            return
        self.choices = choices
        try:
            with atomic_write(self._path) as draft:
                draft.write_bytes(msgspec.json.encode(choices))
        except OSError as error:
            raise InferQueueError(
                f"Cannot write {self._path}: {describe_os_error(error)}. "
                "A restart will forget this."
            ) from None

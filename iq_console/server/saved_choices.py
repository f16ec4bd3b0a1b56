"""What a server keeps of the operator's choices, from one run to the next."""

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

FORMAT = 1


class SavedChoices(Struct, omit_defaults=True):
    format: int
    policy: str | None = None
    dial: Annotated[float, Meta(ge=MIN_DIAL, le=MAX_DIAL)] | None = None
    overruled: dict[str, Any] = {}  # what the config said, when each of those two was chosen
    held_tenants: tuple[str, ...] = ()
    keyed_config: str = ""  # the path of a config that has had keys


class ChoicesFile:
    """A flag beats the screen's choice, which beats the config until that is edited."""

    def __init__(self, state_dir: Path) -> None:
        self.choices = SavedChoices(FORMAT)
        self.trouble = ""
        self._path = state_dir / "choices.json"
        try:
            fields = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Any])
            if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
                raise InferQueueError(
                    f"{self._path} is from a newer InferQueue. Upgrade to use it."
                )
            self.choices = msgspec.convert(fields, SavedChoices)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            self.trouble = (
                f"{self._path} cannot be read ({error}), so earlier choices are not kept."
            )

    def steering(self, options: ServerOptions) -> dict[str, Any]:
        """The policy and the dial, where the screen's choice holds."""
        choices = self.choices
        said = options.config.server
        chosen = {
            "policy": choices.policy if choices.policy in LIVE else None,
            "dial": choices.dial,
        }
        return {
            name: value
            for name, value in chosen.items()
            if value and name not in options.flags and said.get(name) == choices.overruled.get(name)
        }

    def choose(self, name: str, value: object, options: ServerOptions) -> None:
        overruled = self.choices.overruled | {name: options.config.server.get(name)}
        self.keep(overruled=overruled, **{name: value})

    def drop_overruled(self, options: ServerOptions) -> None:
        """Once the config names another, a choice is gone, even if that line goes again."""
        said = options.config.server
        before = self.choices.overruled
        self.keep(
            **{name: None for name in ("policy", "dial") if said.get(name) != before.get(name)}
        )

    def keep(self, **changes: Any) -> None:
        if (choices := msgspec.structs.replace(self.choices, **changes)) == self.choices:
            return
        self.choices = choices
        try:
            with atomic_write(self._path) as draft:
                draft.write_bytes(msgspec.json.encode(choices))
        except OSError as error:
            raise InferQueueError(
                f"Cannot write {self._path}: {describe_os_error(error)}. A restart will forget this."
            ) from None

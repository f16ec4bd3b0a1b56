"""Finds the typos in a key's list of models, from the config and from its running server."""

from collections.abc import Sequence
from contextlib import closing, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from iq_console.cli.operate.server_connection import ServerConnection
from iq_console.cli.operate.tenant_names import list_names
from iq_console.cli.output import print_message
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.config.config_file import Config

_SERVER_TIMEOUT_S = 5.0
# With one of these under [server], the config's [models.NAME] tables are not all of its models.
_OTHER_SOURCES_OF_MODELS = {"model", "ollama_store", "ollama-store", "upstream"}


def check_model_names(names: Sequence[str], config_path: Path, state_dir: Path | None) -> None:
    """Raises for an unknown model if the config lists all its models, and otherwise warns."""
    from iq_console.config.config_file import load_config

    config = load_config(config_path if config_path.exists() else None)
    known = known_model_names(config, state_dir)
    if not known:
        print_message(
            "The names in --models were not checked, since the config lists no models and no "
            "server is running. `iq-console keys` checks them once one is."
        )
    elif problem := describe_unknown_models(names, known):
        if config.models and not config.server.keys() & _OTHER_SOURCES_OF_MODELS:
            raise InferQueueError(f"--models: {problem} Or add it to the config first.")
        print_message(f"Warning: {problem} The key can use it once it is served.")


def known_model_names(config: "Config", state_dir: Path | None) -> set[str]:
    """Returns the names and aliases of a config's models, and of those of any running server."""
    names = {name for model, entry in config.models.items() for name in (model, *entry.aliases)}
    with (
        suppress(InferQueueError),
        closing(ServerConnection(state_dir, _SERVER_TIMEOUT_S)) as server,
    ):
        assert server.log.header is not None  # Without one, the connection raises.
        for model in server.log.header.settings.models:
            names |= {model.name, *model.aliases}
    return names - {"*"}


def describe_unknown_models(names: Sequence[str], known: set[str]) -> str:
    """Returns a message about the first of `names` that is not `known`, or else an empty string."""
    from scheduler.serving.registry.catalog import normalize_model_name

    by_normal_name = {normalize_model_name(name): name for name in known}
    for name in names:
        if normalize_model_name(name) not in by_normal_name:
            closest = get_close_matches(normalize_model_name(name)[:128], by_normal_name, n=1)
            fix = f"Choose among: {list_names(known)}."
            if closest:
                fix = f"Did you mean {by_normal_name[closest[0]]}?"
            return f"there is no model {name[:128]!r}. {fix}"
    return ""

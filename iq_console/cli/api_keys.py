"""`iq-console key` makes or revokes an API key with its rate limits; `keys` lists them."""

import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_json, print_message, print_table
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.config.config_file import ApiKey, Config

# After a revocation, wait this long for the server to say how many requests it ended.
_SERVER_REPLY_S = 10.0


def key(
    tenant: Annotated[str, Argument(help="The name of the person or app that the key is for.")],
    config: Annotated[
        Path, Option(help="The config file that holds the keys. It is created if it is missing.")
    ],
    service_class: Annotated[
        Literal["interactive", "default", "batch"] | None,
        Option("--class", help="The class of the key's requests, which sets their priority."),
    ] = None,
    weight: Annotated[
        float | None,
        opt.positive_option(
            "The key's weight in fair shares. Its class multiplies it. [default: 1]"
        ),
    ] = None,
    requests_per_minute: Annotated[
        int | None, Option(min=0, help="A rate limit on requests. 0 is no limit.")
    ] = None,
    tokens_per_minute: Annotated[
        int | None, Option(min=0, help="A rate limit on tokens. 0 is no limit.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=0, help="A limit on answers in flight at once. 0 is no limit.")
    ] = None,
    trust_user_headers: Annotated[
        bool | None,
        Option(help="Give each person whom Open WebUI names in its headers their own fair share."),
    ] = None,
    crowd: Annotated[
        float | None,
        Option(
            min=1,
            callback=opt.check_finite,
            help="The people behind this key together get at most this many times its weight. "
            "[default: 4]",
        ),
    ] = None,
    metrics: Annotated[
        bool,
        Option("--metrics", help="Make a key that reads only /metrics, which other keys cannot."),
    ] = False,
    revoke: Annotated[bool, Option("--revoke", help="Remove the tenant's keys instead.")] = False,
    id: Annotated[
        str, Option(help="With --revoke: remove only the key with this id, as `keys` lists it.")
    ] = "",
    state_dir: Annotated[
        Path | None,
        Option(
            help="With --revoke: the running server's state directory, to learn how many "
            "requests were ended."
        ),
    ] = None,
) -> None:
    """Make an API key, or revoke one. The key is printed once; the config keeps only its hash.

    A tenant's later key inherits the tenant's limits and settings, unless flags say otherwise.
    """
    settings = {
        "weight": weight,
        "class": service_class,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "concurrency": concurrency,
        "trust_user_headers": trust_user_headers,
        "crowd": crowd,
        "metrics": metrics or None,
    }
    has_settings = any(value is not None for value in settings.values())
    if (revoke and has_settings) or (id and not revoke):
        raise InferQueueError("--id goes with --revoke, and a new key's settings go without it.")
    if revoke:
        _revoke(config, tenant, id, state_dir)
    else:
        _add(config, tenant, settings)


def _add(config_path: Path, tenant: str, settings: dict[str, Any]) -> None:
    from iq_console.config.config_file import load_config
    from iq_console.server.api_key_editing import add_key

    secret = add_key(config_path, tenant, **settings)
    print_message(
        f"Added to {config_path}. A server on that config accepts it within five seconds."
    )
    tenant_keys = [key for key in load_config(config_path).client_keys if key.tenant == tenant]
    if len(tenant_keys) > 1 and not settings["metrics"]:
        print_message(
            f"The key inherits {tenant}'s limits and settings, except those given here. "
            "Keys of one tenant that have the same limit draw on it together."
        )
    print(secret)


def _revoke(config_path: Path, tenant: str, key_id: str, state_dir: Path | None) -> None:
    from iq_console.server.api_key_editing import revoke_keys

    revoked, config = revoke_keys(config_path, tenant, key_id)
    print_message(f"Revoked {len(revoked)} of {tenant}'s keys in {config_path}.")
    state_dir = opt.resolve_state_dir(state_dir or _configured_state_dir(config_path, config))
    replies = _reload_server(revoked, config_path, state_dir)
    for reply in replies:
        print_message(reply)
    if not replies:
        print_message(
            f"No server on that config answered at {state_dir}. A server with another --state-dir "
            "drops the keys within five seconds, ends their requests, and logs how many."
        )
    if not config.client_keys and not all(key.metrics for key in revoked):
        print_message("No key is left, so that server rejects everyone until there is a new one.")


def _configured_state_dir(config_path: Path, config: "Config") -> Path | None:
    from iq_console.server.models_to_serve import relative_to_config

    written = config.server.get("state_dir") or config.server.get("state-dir")
    return relative_to_config(config_path, str(written)) if written else None


def _reload_server(revoked: list["ApiKey"], config_path: Path, state_dir: Path) -> list[str]:
    """Has a running server reload its config, to drop the revoked API keys at once.

    Returns the server's message about how many requests it ended for each key. The list is empty if
    no server at `state_dir` uses this config, or if it does not reply.
    """
    from iq_console.server.control_socket import SocketLink
    from iq_console.server.operator_command_types import ReloadConfig
    from iq_console.server.saved_operator_choices import ChoicesFile
    from scheduler.core.events import Mark

    try:
        if not ChoicesFile(state_dir).config_has_had_keys(config_path):
            return []
        link = SocketLink(state_dir)
    except InferQueueError:
        return []
    replies: dict[str, str] = {}
    with closing(link):
        link.send(ReloadConfig())
        deadline_s = time.monotonic() + _SERVER_REPLY_S
        while len(replies) < len(revoked) and time.monotonic() < deadline_s:
            time.sleep(0.05)
            for event in link.take_events() or ():
                if isinstance(event, Mark) and event.kind == "revoke":
                    replies |= {key.id: event.text for key in revoked if key.id in event.text}
    return list(replies.values())


def keys(
    config: Annotated[Path, Option(help="The config file that holds the keys.")],
    json: opt.AsJson = False,
) -> None:
    """List the API keys and their limits. A key itself is never stored, so it cannot be shown."""
    from iq_console.config.config_file import load_config

    api_keys = load_config(config).keys
    if json:
        print_json({"keys": [_public_fields(api_key) for api_key in api_keys]})
        return
    print_table(
        f"Keys in {config}" if api_keys else f"{config} has no keys. `iq-console key` makes one.",
        ("tenant", "id", "class", "weight", "requests/min", "tokens/min", "concurrency", "for"),
        map(_table_row, api_keys),
    )


def _public_fields(api_key: "ApiKey") -> dict[str, Any]:
    """Returns an API key as `keys --json` prints it: its id and its settings, but not its hash."""
    from msgspec.structs import asdict

    fields = asdict(api_key)
    del fields["sha256"]
    return {"id": api_key.id, "class": fields.pop("service_class"), **fields}


def _table_row(api_key: "ApiKey") -> list[str]:
    limits = (api_key.requests_per_minute, api_key.tokens_per_minute, api_key.concurrency)
    purpose = ""
    if api_key.metrics:
        purpose = "metrics"
    elif api_key.trust_user_headers:
        purpose = "many people"
    return [
        api_key.tenant,
        api_key.id,
        api_key.service_class,
        f"{api_key.weight:g}",
        *(f"{limit:,}" if limit else "-" for limit in limits),
        purpose,
    ]

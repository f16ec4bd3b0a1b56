"""The commands that make, revoke and list API keys."""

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

_REPLY_S = 10.0
_FOLLOWS = "A server on that config follows within five seconds."


def key(
    tenant: Annotated[str, Argument(help="Whose key it is.")],
    config: Annotated[Path, Option(help="The config to add it to; made if it is missing.")],
    service_class: Annotated[
        Literal["interactive", "default", "batch"] | None, Option("--class")
    ] = None,
    weight: Annotated[float | None, opt.positive_option("Its share, against 1 for others.")] = None,
    requests_per_minute: Annotated[int | None, Option(min=0, help="0 is no limit.")] = None,
    tokens_per_minute: Annotated[int | None, Option(min=0, help="0 is no limit.")] = None,
    concurrency: Annotated[
        int | None, Option(min=0, help="Answers in flight at once; 0 is no limit.")
    ] = None,
    trust_user_headers: Annotated[
        bool | None, Option(help="Tell Open WebUI's users apart.")
    ] = None,
    crowd: Annotated[
        float | None,
        Option(
            min=1, callback=opt.check_finite, help="The most weights that its users get in all. [4]"
        ),
    ] = None,
    metrics: Annotated[
        bool, Option("--metrics", help="It reads only /metrics, which no other key can.")
    ] = False,
    revoke: Annotated[bool, Option("--revoke", help="Remove the tenant's keys instead.")] = False,
    id: Annotated[str, Option(help="With --revoke: only the key that `keys` lists so.")] = "",
    state_dir: Annotated[
        Path | None,
        Option(help="With --revoke: the running server's, to hear how many requests ended."),
    ] = None,
) -> None:
    """Make an API key, or revoke one. It is printed once; the config keeps only its hash.

    A tenant's further key takes over its limits and settings, unless flags say otherwise.
    """
    from iq_console.config.config_file import load_config
    from iq_console.server.api_key_editing import add_key, revoke_keys

    fields = {
        "weight": weight,
        "class": service_class,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "concurrency": concurrency,
        "trust_user_headers": trust_user_headers,
        "crowd": crowd,
        "metrics": metrics or None,
    }
    if any(value is not None for value in fields.values()) if revoke else id:
        raise InferQueueError("--id goes with --revoke, and a new key's settings without it.")
    if revoke:
        revoked, left = revoke_keys(config, tenant, id)
        print_message(f"Revoked {len(revoked)} of {tenant}'s keys in {config}.")
        for line in _end_requests(revoked, config, _state_dir(state_dir, config, left)):
            print_message(line)
        if not left.client_keys and not all(one.metrics for one in revoked):
            print_message(
                "No key is left, so that server refuses everyone until there is a new one."
            )
        return
    secret = add_key(config, tenant, **fields)
    print_message(f"Added to {config}. {_FOLLOWS}")
    own = [one for one in load_config(config).client_keys if one.tenant == tenant]
    if len(own) > 1 and not metrics:
        print_message(
            f"It takes over {tenant}'s limits and settings, but for those given here. "
            "It uses up each limit together with the keys that have the same one."
        )
    print(secret)


def _state_dir(given: Path | None, path: Path, config: "Config") -> Path:
    from iq_console.server.model_specs import relative_to_config

    written = config.server.get("state_dir") or config.server.get("state-dir")
    return opt.resolve_state_dir(
        given or (relative_to_config(path, str(written)) if written else None)
    )


def _end_requests(revoked: list["ApiKey"], path: Path, state_dir: Path) -> list[str]:
    """Have the config's server drop these keys now, and return what it says of their requests."""
    from iq_console.server.commands import ReloadConfig
    from iq_console.server.control_socket import SocketLink
    from iq_console.server.saved_choices import ChoicesFile
    from scheduler.core.events import Mark

    unheard = (
        f"No server on that config answered at {state_dir}. One with another --state-dir follows "
        "within five seconds, ends the keys' requests, and logs how many."
    )
    reports: dict[str, str] = {}
    try:
        if ChoicesFile(state_dir).choices.keyed_config != str(path.resolve()):
            return [unheard]
        link = SocketLink(state_dir)
    except InferQueueError:
        return [unheard]
    with closing(link):
        link.send(ReloadConfig())
        until_s = time.monotonic() + _REPLY_S
        while len(reports) < len(revoked) and time.monotonic() < until_s:
            time.sleep(0.05)
            marks = [
                e for e in link.take_events() or () if isinstance(e, Mark) and e.kind == "revoke"
            ]
            reports |= {key.id: m.text for m in marks for key in revoked if key.id in m.text}
    return list(reports.values()) or [unheard]


def keys(
    config: Annotated[Path, Option(help="The config that holds them.")], json: opt.AsJson = False
) -> None:
    """List the keys and their limits. A key itself is never stored, so it cannot be shown."""
    from msgspec.structs import asdict

    from iq_console.config.config_file import load_config
    from iq_console.server.api_key_editing import LIMITS

    rows: list[dict[str, Any]] = [
        {"id": key.id, "class": key.service_class}
        | {name: v for name, v in asdict(key).items() if name not in ("sha256", "service_class")}
        for key in load_config(config).keys
    ]
    if json:
        print_json({"keys": rows})
        return
    print_table(
        f"Keys in {config}" if rows else f"{config} has no keys. `iq-console key` makes one.",
        ("tenant", "id", "class", "weight", "requests/min", "tokens/min", "at once", "for"),
        (
            [
                *(row["tenant"], row["id"], row["class"], f"{row['weight']:g}"),
                *(f"{row[name]:,}" if row[name] else "-" for name in LIMITS),
                "metrics" if row["metrics"] else "many people" if row["trust_user_headers"] else "",
            ]
            for row in rows
        ),
    )

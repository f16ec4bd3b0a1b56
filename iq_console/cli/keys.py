"""The commands that make, revoke and list API keys."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from iq_console.cli import options as opt
from iq_console.cli.output import print_json, table, tell
from scheduler.errors import InferQueueError

_ID_CHARS = 8
_FOLLOWS = "A server on that config follows within five seconds."


def key(
    tenant: Annotated[str, Argument(help="Whose key it is.")],
    config: Annotated[Path, Option(help="The config to add it to; made if it is missing.")],
    service_class: Annotated[
        Literal["interactive", "default", "batch"] | None, Option("--class")
    ] = None,
    weight: Annotated[float | None, opt.above_zero("Its share, against 1 for others.")] = None,
    requests_per_minute: Annotated[int | None, Option(min=1)] = None,
    tokens_per_minute: Annotated[int | None, Option(min=1)] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Answers in flight at once.")] = None,
    trust_user_headers: Annotated[
        bool, Option("--trust-user-headers", help="Tell Open WebUI's users apart.")
    ] = False,
    crowd: Annotated[
        float | None,
        Option(min=1, callback=opt.finite, help="The most weights that its users get in all. [4]"),
    ] = None,
    metrics: Annotated[
        bool, Option("--metrics", help="It reads only /metrics, which other keys then cannot.")
    ] = False,
    revoke: Annotated[bool, Option("--revoke", help="Remove the tenant's keys instead.")] = False,
    id: Annotated[str, Option(help="With --revoke: only the key that `keys` lists so.")] = "",
) -> None:
    """Make an API key, or revoke one. It is printed once; the config keeps only its hash."""
    from iq_console.server.keyring import add_key, revoke_keys

    fields = {
        "weight": weight,
        "class": service_class,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "concurrency": concurrency,
        "trust_user_headers": trust_user_headers or None,
        "crowd": crowd,
        "metrics": metrics or None,
    }
    if any(fields.values()) if revoke else id:
        raise InferQueueError("--id goes with --revoke, and a new key's settings without it.")
    if revoke:
        revoked, left = revoke_keys(config, tenant, id)
        tell(f"Revoked {len(revoked)} of {tenant}'s keys in {config}. {_FOLLOWS}")
        if not left.client_keys and not all(one.metrics for one in revoked):
            tell("No key is left, so that server refuses everyone until there is a new one.")
        return
    secret = add_key(config, tenant=tenant, **fields)
    tell(f"Added to {config}. {_FOLLOWS}")
    print(secret)


def keys(
    config: Annotated[Path, Option(help="The config that holds them.")], json: opt.AsJson = False
) -> None:
    """List the keys and their limits. A key itself is never stored, so it cannot be shown."""
    from msgspec.structs import asdict

    from iq_console.api.config import load_config

    rows = [
        {"id": fields.pop("sha256")[:_ID_CHARS], "class": fields.pop("service_class"), **fields}
        for fields in map(asdict, load_config(config).keys)
    ]
    if json:
        print_json({"keys": rows})
        return
    limits = ("requests_per_minute", "tokens_per_minute", "concurrency")
    table(
        f"Keys in {config}" if rows else f"{config} has no keys. `iq-console key` makes one.",
        ("tenant", "id", "class", "weight", "requests/min", "tokens/min", "at once", "for"),
        (
            [
                *(row["tenant"], row["id"], row["class"], f"{row['weight']:g}"),
                *(f"{row[name]:,}" if row[name] else "-" for name in limits),
                "metrics" if row["metrics"] else "many people" * row["trust_user_headers"],
            ]
            for row in rows
        ),
    )

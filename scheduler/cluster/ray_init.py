"""Starts a cluster on loopback or joins one, and works out what each replica takes of it."""

from __future__ import annotations

import math
import os
import secrets
import site
import socket
import time
from pathlib import Path

from scheduler.cluster import version_check
from scheduler.cluster.driver_messages import Joined, JoinRequest, Node, ReplicaResources
from scheduler.cluster.options import ClusterOptions
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.model_opener import MemorySurvey, survey_local_memory

_OBJECT_STORE_BYTES = 768 << 20  # a few paused answers on their way. Ray's own is 30% of memory
_CONNECT_S = 5.0
_FREED_S = 15.0
_ANSWER_S = 120.0
_TOKENLESS = "--allow-tokenless"
OTHER_BUILD = "has another InferQueue than the server's, or none. Install the same one there"


def prepare(options: ClusterOptions, folder: Path) -> None:
    """Before Ray is imported, since it reads its settings then."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token"}
    if options.is_local:
        # With this file in its home, Ray asks no cloud's metadata service what box it is on.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
        os.environ |= {
            "PYTHONUSERBASE": site.getuserbase(),
            "HOME": str(folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it listens beyond loopback
            "RAY_worker_niceness": "0",
        }
    elif not _has_token():
        if not options.allow_tokenless:
            raise InferQueueError(
                f"There is no token for the cluster at {options.address}. Put it in "
                f"~/.ray/auth_token or RAY_AUTH_TOKEN. If it has none, pass {_TOKENLESS}."
            )
        os.environ["RAY_AUTH_MODE"] = "disabled"
    os.chdir(folder)  # Ray puts this folder on its actors' path


def _has_token() -> bool:
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(Path(path).absolute())
    return (
        bool(os.environ.get("RAY_AUTH_TOKEN"))
        or Path(path or Path.home() / ".ray" / "auth_token").is_file()
    )


def join(joining: JoinRequest, folder: Path) -> Joined:
    options = joining.options
    if options.is_local:
        _start(folder)
    else:
        _connect(options)
        _inspect(options)
    found = tuple(sorted(nodes().values()))
    if joining.earlier is not None:
        return joining.earlier._replace(nodes=found)
    reservation, sharing = choose_resources(joining, found)
    replicas = options.replicas or reservation.default_replicas(found)
    if options.is_local and reservation.gpus and replicas > found[0].gpus:
        raise InferQueueError(
            f"--replicas {replicas} needs as many GPUs, and this box has {found[0].gpus}."
        )
    if not reservation.default_replicas(found):
        raise InferQueueError(
            f"No box of the cluster has {reservation.cores:g} cores for a replica. Lower "
            "--threads, or add a box."
        )
    survey = None
    if joining.host_memory is not None and not joining.weightless:
        survey = _survey(reservation, joining.host_memory, sharing)
    return Joined(found, replicas, reservation, sharing, survey)


def choose_resources(joining: JoinRequest, found: tuple[Node, ...]) -> tuple[ReplicaResources, int]:
    """And how many replicas share a box."""
    options = joining.options
    most_gpus = max(box.gpus for box in found)
    if most_gpus and joining.wants_gpus and not joining.weightless:
        return ReplicaResources(1, 0), min(most_gpus, options.replicas or most_gpus)
    cores = [box.cores for box in found if box.cores] or [1]
    sharing = math.ceil((options.replicas or 1) / len(cores))
    if options.is_local or joining.weightless:
        return ReplicaResources(0, 0), sharing
    part = min(cores) // sharing or math.floor(1e4 * min(cores) / sharing) / 1e4
    return ReplicaResources(0, joining.threads or part), sharing


def _start(folder: Path) -> None:
    import ray

    ray.init(
        "local",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        resources={"TPU": 0},  # or it asks Google's metadata service
        _temp_dir=str(folder),
    )


def _connect(options: ClusterOptions) -> None:
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    try:
        socket.create_connection(options.head, _CONNECT_S).close()  # Ray would try for minutes
    except OSError as error:
        raise InferQueueError(
            f"Cannot reach a cluster at {options.address}: {describe_os_error(error)}. Start its head with "
            "`ray start --head`, or give --ray local."
        ) from None
    try:
        GcsClient(options.address)  # `init` would try a wrong token for 20 s, and then hide why
        ray.init(options.address, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise InferQueueError(
            f"The cluster at {options.address} was not given its token. Put that in "
            "~/.ray/auth_token or RAY_AUTH_TOKEN."
        ) from None
    except Exception as error:  # Ray raises many kinds
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InferQueueError(
            f"Cannot join the cluster at {options.address}: {cause}. This box must be one of its "
            f"own, with the same Ray and Python: run `ray start --address {options.address}` here."
        ) from None


def nodes() -> dict[str, Node]:
    import ray

    return {
        node["NodeID"]: Node(
            node["NodeManagerAddress"],
            *(int(node["Resources"].get(kind, 0)) for kind in ("GPU", "CPU")),
        )
        for node in ray.nodes()
        if node["Alive"]
    }


def own_node() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def _inspect(options: ClusterOptions) -> None:
    """A cluster without a token takes any, so only its own boxes can say that it has none."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

    task = ray.remote(num_cpus=0, max_retries=0)(version_check.introduce)
    own = version_check.build()
    asked = [
        (box, task.options(scheduling_strategy=On(id, soft=False)).remote())
        for id, box in nodes().items()
        if box.gpus or box.cores
    ]
    for box, answer in asked:
        try:
            build, has_token = ray.get(answer, timeout=_ANSWER_S)
        except ray.exceptions.RayTaskError:
            build = ""
            has_token = True
        except ray.exceptions.RayError:
            continue  # it has just gone, and Ray has yet to notice
        if not (has_token or options.allow_tokenless):
            raise InferQueueError(
                f"The cluster at {options.address} asks for no token, so anyone who can reach it "
                f"can run code there. Start it with RAY_AUTH_MODE=token, or pass {_TOKENLESS}."
            )
        if build != own:
            raise InferQueueError(f"The box {box.name} {OTHER_BUILD}.")


def _survey(
    reservation: ReplicaResources, host_memory: HostMemoryBudget, sharing: int
) -> MemorySurvey:
    import ray

    kind, wanted = ("GPU", 1) if reservation.gpus else ("CPU", reservation.cores)
    until_s = time.monotonic() + _FREED_S  # a server that has just ended may still hold them
    while ray.available_resources().get(kind, 0) < wanted:
        if time.monotonic() > until_s:
            raise InferQueueError(
                f"Others hold the cluster's {kind}s, and none is free for a replica. `ray status` "
                "shows what is in use."
            )
        time.sleep(0.5)
    task = ray.remote(**reservation.options, max_calls=1)(survey_local_memory)
    found: MemorySurvey = ray.get(task.remote(host_memory, sharing), timeout=_ANSWER_S)
    return found

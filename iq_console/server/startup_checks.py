"""Checks a server's options before any model loads, so that a mistake is reported at once."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from iq_console.api.access.authentication import Authenticator, is_loopback
from iq_console.server.options import ServerOptions
from iq_console.server.saved_operator_choices import ChoicesFile
from iq_console.server.tls_monitor import TlsMonitor
from scheduler.errors import InferQueueError
from scheduler.models.hardware.host_memory_limits import total_bytes
from scheduler.policies import find_policy
from scheduler.serving.registry.catalog import ModelSpec
from workloads.readers import read_workload
from workloads.traffic.send_schedule import build_schedule
from workloads.workload_row import WorkloadRow


class CheckedInputs(NamedTuple):
    """The models, saved settings, API keys, certificate and workload, as read at startup."""

    model_specs: list[ModelSpec]  # This is empty until an `--upstream` has answered.
    choices_file: ChoicesFile
    authenticator: Authenticator
    tls: TlsMonitor
    workload: list[WorkloadRow]


def check_options(options: ServerOptions, warn: Callable[[str], None]) -> CheckedInputs:
    """Raises an `InferQueueError` for options that cannot work, and warns of doubtful ones."""
    find_policy(options.settings.policy)
    options.upstream_watcher.ask(options.upstreams.addresses)
    model_specs = _list_models(options, warn)
    choices_file = ChoicesFile(options.state_dir)
    if choices_file.read_error:
        warn(f"Warning: {choices_file.read_error}")
    authenticator = _make_authenticator(options, choices_file)
    _check_access(options, authenticator, warn)
    tls = TlsMonitor(options)
    if warning := tls.warning(options.config):
        warn(f"Warning: {warning}")
    if not options.cluster and (options.host_memory_bytes or 0) > total_bytes():
        warn(
            f"Warning: --host-memory is in GiB, and this machine has {total_bytes() / 2**30:.0f}, "
            "so the cache may take all of its memory. Lower it."
        )

    # The next two modules are slow to import, so they are imported only when they are needed.
    if options.predictor not in ("distilbert", "prompt-length"):
        from scheduler.predictors.regression_head import RegressionHead

        RegressionHead.load(Path(options.predictor))
    if options.db:
        from scheduler.telemetry.postgres.connection import check_url

        check_url(options.db)

    workload = read_workload(options.workload, warn) if options.workload else []
    if workload:
        build_schedule(workload, options.traffic, options.seed)
    return CheckedInputs(model_specs, choices_file, authenticator, tls, workload)


def _list_models(options: ServerOptions, warn: Callable[[str], None]) -> list[ModelSpec]:
    """Returns the models to serve, or none if no `--upstream` has answered yet."""
    upstreams = options.upstreams
    if upstreams.watcher.why_none_has_answered(upstreams.whole):
        return []
    model_specs = options.model_specs
    problems = upstreams.problems(model_specs)
    if all(spec.is_missing for spec in model_specs):
        raise InferQueueError(" ".join(problems))
    engine = options.engine
    if all(spec.upstreams for spec in model_specs):
        if engine.mmproj or engine.draft or engine.chat_template or options.cluster:
            flags = "--mmproj, --draft, --chat-template, --ray and --replicas"
            problems.append(f"{flags} apply only to a local model.")
    elif options.cluster:
        options.cluster.check()
    for problem in problems:
        warn(f"Warning: {problem}")
    return model_specs


def wait_for_upstream_models(
    options: ServerOptions, report: Callable[[str], None], forever: bool
) -> list[ModelSpec]:
    """Returns the models to serve once an `--upstream` answers, if `check_options` found none."""
    options.upstream_watcher.wait_for_any(options.upstreams.whole, report, forever)
    return _list_models(options, report)


def _make_authenticator(options: ServerOptions, choices_file: ChoicesFile) -> Authenticator:
    """Returns the authenticator of API keys for these options.

    A config that has ever had keys goes on requiring one unless `--allow-keyless` is given, so that
    revoking the last key does not open the server to everyone.
    """
    config_file = options.config_file
    had_keys = config_file is not None and choices_file.config_has_had_keys(config_file)
    require_key = had_keys and "allow_keyless" not in options.command_line_flags
    return Authenticator(options.config, is_loopback(options.host), require_key)


def _check_access(
    options: ServerOptions, authenticator: Authenticator, warn: Callable[[str], None]
) -> None:
    """Warns if the config file has no API keys, and raises if the server would be left open.

    Open means that it needs no key and listens beyond loopback, without `--allow-keyless`.
    """
    if options.config_file and not options.config.client_keys:
        if authenticator.requires_key:
            effect = (
                "everyone is rejected. Make one with `iq-console key`, or pass --allow-keyless."
            )
        else:
            effect = "anyone who can reach the server may use it. `iq-console key` makes one."
        warn(f"Warning: {options.config_file} has no keys, so {effect}")
    on_network = options.port is not None and not is_loopback(options.host)
    if on_network and not authenticator.requires_key and not options.allow_keyless:
        raise InferQueueError(
            f"Anyone who can reach {options.host} could use this server, since it has no keys. "
            "Make one with `iq-console key`, or pass --allow-keyless."
        )

"""Puts a server together, carries out the operator's commands, and takes it apart in order."""

from __future__ import annotations

import gc
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from iq_console.api.access.authentication import Authenticator, is_loopback
from iq_console.api.app import StartupGuard, make_app
from iq_console.api.http_server import HttpServer, bind_socket, socket_address
from iq_console.server import commands as cmd
from iq_console.server.config_reload import ConfigReloader
from iq_console.server.options import ServerOptions
from iq_console.server.saved_choices import ChoicesFile
from iq_console.server.state_dir import StateDirectory
from scheduler.cluster.startup import serve_on_cluster
from scheduler.core.events import AnyEvent
from scheduler.errors import InferQueueError
from scheduler.models.hardware.host_memory_limits import (
    HostMemoryBudget,
    total_bytes,
    tune_malloc_to_release_memory,
)
from scheduler.policies import find_policy
from scheduler.predictors.messages import PredictorSetup
from scheduler.serving.local_startup import serve_locally
from scheduler.serving.service import Service
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from scheduler.telemetry.recordings.recorder import Recorder, check_record_path
from scheduler.telemetry.usage.live_writer import UsageWriter
from workloads.readers import read_workload
from workloads.traffic.load_generator import LoadGenerator
from workloads.traffic.send_schedule import build_schedule
from workloads.workload_row import WorkloadRow

if TYPE_CHECKING:
    from scheduler.telemetry.postgres.live_mirror import PostgresMirror

_CHORES_S = 0.25


class Server:
    """It is also the link for a screen in its own process."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.stop_when_idle = False
        self.failure = ""  # why it had to end
        self.stopped = threading.Event()
        self.exit_messages: list[str] = []
        self._commands: queue.SimpleQueue[cmd.Command] = queue.SimpleQueue()
        self._stop_by: float | None = None
        self._mirror: PostgresMirror | None = None

    def start(self, tell: Callable[[str], None] = lambda _: None) -> bool:
        """False if it was told to stop while loading. The load goes on until the process ends."""
        self._rows = self._check(tell)
        tune_malloc_to_release_memory()
        with ExitStack() as parts:
            if not self._open(parts, tell):
                return False
            self._parts = parts.pop_all()
        self._feed = self.service.bus.subscribe()
        # What was loaded stays for good, so a full collection need not stall a step to walk it.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)  # and with a long queue, a full one is rare
        threading.Thread(target=self._keep, name="keeper", daemon=True).start()
        return True

    def take_events(self) -> list[AnyEvent] | None:
        gone = self.stopped.is_set()
        return self._feed.take() or (None if gone else [])

    def unsubscribe(self) -> None:
        self._feed.close()

    def send(self, command: cmd.Command) -> None:
        """Safe from any thread, and from a signal handler."""
        self._commands.put(command)

    def _check(self, tell: Callable[[str], None]) -> list[WorkloadRow]:
        """Whatever can be refused before the model takes its time to load."""
        options = self.options
        find_policy(options.settings.policy)
        if options.cluster:
            options.cluster.check()
        self._wishes = options.model_specs
        self._remembered = ChoicesFile(options.state_dir)
        was_keyed = self._remembered.choices.keyed_config == str(
            options.config_file and options.config_file.resolve()
        )
        opened = "allow_keyless" in options.flags  # only a flag opens what once had keys
        self._gate = Authenticator(
            options.config, is_loopback(options.host), was_keyed and not opened
        )
        if self._remembered.trouble:
            tell(f"Warning: {self._remembered.trouble}")
        if options.config_file and not options.config.client_keys:
            tell(
                f"Warning: {options.config_file} has no keys, so "
                + (
                    "everyone is refused. Make one with `iq-console key`, or pass --allow-keyless."
                    if self._gate.requires_key
                    else "anyone who can reach the server may use it. `iq-console key` makes one."
                )
            )
        if not options.cluster and (options.host_memory_bytes or 0) > total_bytes():
            tell(
                f"Warning: --host-memory is in GiB, and this box has {total_bytes() / 2**30:.0f}, "
                "so the cache may take all of its memory. Lower it."
            )
        exposed = options.port is not None and not is_loopback(options.host)
        if exposed and not self._gate.requires_key and not options.allow_keyless:
            raise InferQueueError(
                f"Anyone who can reach {options.host} could use this server, since it has no keys. "
                "Make one with `iq-console key`, or pass --allow-keyless."
            )
        if options.predictor not in ("distilbert", "prompt-length"):
            from scheduler.predictors.regression_head import RegressionHead

            RegressionHead.load(Path(options.predictor))
        if options.db:
            from scheduler.telemetry.postgres.connection import check_url

            check_url(options.db)
        rows = read_workload(options.workload, tell) if options.workload else []
        if rows:
            build_schedule(rows, options.traffic, options.seed)
        return rows

    def _open(self, parts: ExitStack, tell: Callable[[str], None]) -> bool:
        """The parts close in the reverse of this order. Those that others can reach come first."""
        options = self.options
        self._state = parts.enter_context(closing(StateDirectory(options.state_dir, self.send)))
        if options.record:
            check_record_path(options.record)
        stores = parts.enter_context(ExitStack())
        first = self._wishes[0].engine.model
        startup_guard = StartupGuard("mock" if first == "mock" else "real")
        address = ""
        if options.port is not None:
            listener = parts.enter_context(bind_socket(options.host, options.port))
            parts.callback(HttpServer(startup_guard, listener, self._log_error).close)
            address = socket_address(listener)
        usage = UsageWriter(options.state_dir, tell)
        stores.callback(self._close_usage, usage)
        tell(f"Loading {first or 'the default model'}...")
        if (service := self._load(address, tell)) is None:
            return False
        parts.callback(service.close)
        self.service = service
        bus = service.bus
        self._state.follow(bus)
        folder = options.state_dir / "recordings"
        usage.start(bus)
        self.recorder = Recorder(
            bus,
            options.record,
            folder,
            options.record_text,
            options.retention,
            may_prune=lambda: usage.old_runs_counted,
        )
        stores.callback(self._close_recorder)
        if options.db:
            self._open_mirror(stores, options.db)
        self._metrics = PrometheusMetrics(bus)
        if bus.header.source == "real" and not options.cluster:
            from scheduler.backends.llama.bindings import abort_listeners

            abort_listeners.append(self._record_abort)
            stores.callback(abort_listeners.remove, self._record_abort)
        learns = bus.header.source == "real" and self._state.writable
        learned_in = options.state_dir if learns else None
        name = service.catalog.models[0].codec.card.name
        service.start_predictor(PredictorSetup(options.predictor, name, learned_in))
        self.driver = parts.enter_context(closing(LoadGenerator(service, options.seed)))
        self._following = ConfigReloader(options, service, self._gate, self._remembered)
        if kept := self._remembered.steering(options):
            said = " and ".join(f"{name} {value}" for name, value in kept.items())
            tell(f"Keeping {said}, as chosen on the screen. A flag overrides that.")
        if held := self._remembered.choices.held_tenants:
            service.set_controls(held_tenants=held)
            tell(f"Still holding {', '.join(held)}. The People view releases them.")
        startup_guard.app = make_app(service, self._gate, self._metrics)
        return True

    def _load(self, address: str, tell: Callable[[str], None]) -> Service | None:
        """On another thread, so that this one can hear a stop. Other commands wait."""
        options = self.options
        loaded = Future[Service]()
        cluster = options.cluster
        serve = partial(serve_on_cluster, cluster) if cluster else serve_locally

        def load() -> None:
            try:
                service = serve(
                    self._wishes,
                    msgspec.structs.replace(options.settings, **self._remembered.steering(options)),
                    host_memory=HostMemoryBudget(options.host_memory_bytes),
                    ceiling=options.ceiling,
                    address=address,
                )
                loaded.set_result(service)
            except Exception as error:  # raised again by the thread that waits
                loaded.set_exception(error)

        threading.Thread(target=load, name="loader", daemon=True).start()
        later = []
        began_s = time.monotonic()
        minutes = 0
        while not wait([loaded], _CHORES_S / 5).done:
            if time.monotonic() - began_s > 60 * (minutes + 1):
                minutes += 1
                tell(f"Still loading after {minutes} min. Ctrl-C or `iq-console stop` ends it.")
            while not self._commands.empty():
                later.append(self._commands.get())
                if isinstance(later[-1], cmd.Stop):
                    return None
        for command in later:
            self.send(command)
        return loaded.result()

    def _log_error(self, text: str) -> None:
        if hasattr(self, "service"):
            self.service.bus.log("error", text)

    def _record_abort(self, cause: str) -> None:
        """The process ends as soon as this returns."""
        self.service.bus.log("error", cause)
        self.recorder.flush()

    def _open_mirror(self, parts: ExitStack, url: str) -> None:
        from scheduler.telemetry.postgres.live_mirror import PostgresMirror

        self._mirror = mirror = PostgresMirror(
            url, self.service.bus, self.recorder, self.options.record_text
        )

        def close() -> None:
            mirror.close()
            if mirror.error:
                self.exit_messages.append(
                    f"The database lacks the end of this run. {mirror.error} Add it later with "
                    f"`iq-console import {self.recorder.path} --db URL`."
                )

        parts.callback(close)

    def _close_usage(self, usage: UsageWriter) -> None:
        usage.close()
        if usage.error:
            self.exit_messages.append(f"{usage.error} The next start counts from the recording.")

    def _close_recorder(self) -> None:
        self.recorder.close()
        self.exit_messages.append(self.recorder.error or f"Recorded to {self.recorder.path}")

    def _keep(self) -> None:
        service = self.service
        try:
            while not (service.failure or self._is_done()):
                with suppress(queue.Empty):
                    command = self._commands.get(timeout=_CHORES_S)
                    try:
                        self._perform(command)
                    except Exception as error:  # no command may end the server
                        service.bus.log("error", str(error))
                self._state.mend()
                self._following.check()
                if self._mirror is not None:
                    self._mirror.check_responsive()
                self._metrics.update()
                if self._rows and service.ready and self._stop_by is None:
                    self.driver.play_workload(self._rows, self.options.traffic, self.options.seed)
                    self._rows = []
        finally:
            try:
                self.failure = service.failure
                self._parts.close()
            finally:
                self.stopped.set()

    def _is_done(self) -> bool:
        idle = not self.service.in_flight
        if self._stop_by is not None:
            return idle or time.monotonic() >= self._stop_by
        return (
            self.stop_when_idle
            and not self._rows
            and self.driver.workload_sent
            and not self.service.in_flight
        )

    def _perform(self, command: cmd.Command) -> None:
        service = self.service
        driver = self.driver
        match command:
            case cmd.SetPolicy(policy):
                service.set_controls(policy=policy)
                service.publish_mark("policy", f"policy {policy}")
                self._remembered.choose("policy", policy, self._following.options)
            case cmd.SetDial(dial):
                service.set_controls(dial=dial)
                service.publish_mark("dial", f"boost's dial at {dial:g}")
                self._remembered.choose("dial", dial, self._following.options)
            case cmd.HoldTenant(tenant, held):
                others = [name for name in service.controls.held_tenants if name != tenant]
                service.set_controls(held_tenants=(*others, *[tenant] * held))
                service.publish_mark("hold", f"{tenant} {'held' if held else 'released'}")
                self._remembered.keep(held_tenants=service.controls.held_tenants)
            case cmd.CancelTenant(tenant):
                service.cancel_tenant(tenant, "operator")
                service.publish_mark("cancel", f"cancel all of {tenant}")
            case cmd.Hold(held):
                service.set_controls(held=held)
                service.publish_mark("hold", "admission held" if held else "admission released")
            case cmd.SetTraffic(per_s):
                driver.set_steady_rate(per_s)
                service.set_controls(traffic_per_s=per_s)
                service.publish_mark(
                    "traffic", f"steady traffic at {per_s:.2g}/s" if per_s else "traffic off"
                )
            case cmd.Burst(again=True):
                service.publish_mark("burst", f"burst of {driver.repeat_burst()}, again")
            case cmd.Burst(size, mix, workload):
                rows = read_workload(Path(workload).expanduser()) if workload else []
                service.publish_mark("burst", f"burst of {size} {'from a file' if rows else mix}")
                driver.send_burst(size, mix, rows)
            case cmd.TypePrompt(text):
                service.publish_mark("prompt", "a typed prompt")
                driver.send_typed_prompt(text)
            case cmd.Cancel(id):
                service.cancel(id, "operator")
                service.publish_mark("cancel", f"cancel #{id}")
            case cmd.MoveToFront(id):
                service.move_to_front(id)
                service.publish_mark("front", f"#{id} to the front")
            case cmd.LoadModel(model, loaded):
                service.load(model, loaded)
                service.publish_mark("model", f"{'load' if loaded else 'unload'} {model}")
            case cmd.PinModel(model, pinned):
                service.set_pinned(model, pinned)
                service.publish_mark("model", f"{'pin' if pinned else 'unpin'} {model}")
            case cmd.DrainReplica(replica, draining):
                service.publish_mark(
                    "replica", f"{'drain' if draining else 'start'} replica {replica}"
                )
                service.drain(replica, draining)
            case cmd.AddReplica():
                service.publish_mark("replica", "add a replica")
                service.add_replica()
            case cmd.ReloadConfig():
                self._following.reload()
            case cmd.Stop(drain_s):
                self._stop(self._following.options.drain_s if drain_s is None else drain_s)

    def _stop(self, drain_s: float) -> None:
        by = time.monotonic() + drain_s
        self._stop_by = min(by, self._stop_by or by)
        self.driver.close()
        self.service.set_controls(draining=True, held=False, traffic_per_s=0.0)
        self.service.publish_mark("stop", f"stopping; what is in flight has {drain_s:g} s")

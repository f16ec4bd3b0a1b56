"""Puts a server together, carries out the operator's commands, and takes it apart in order."""

from __future__ import annotations

import gc
import queue
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from iq_console.api.access import is_loopback
from iq_console.api.app import make_app
from iq_console.api.config import Config
from iq_console.api.listener import HttpServer, address_of, bind
from iq_console.server import commands as cmd
from iq_console.server.control import ControlSocket, StateLock
from scheduler.backends.engines import EngineOptions, engine_messages, open_engine, spare_gpu_bytes
from scheduler.core.events import AnyEvent
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.files import explain
from scheduler.policies import find_policy
from scheduler.predictors.messages import Brief
from scheduler.serving.runtime import DEFAULT_CEILING, Runtime
from scheduler.telemetry.metrics import Metrics
from scheduler.telemetry.recorder import Recorder, Retention, check_target
from workloads.readers import read_workload
from workloads.row import Row
from workloads.traffic.driver import Driver
from workloads.traffic.schedule import Traffic, schedule

_CHORES_S = 0.25


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    state_dir: Path
    engine: EngineOptions = field(default_factory=EngineOptions)
    settings: Settings = field(default_factory=Settings)
    config: Config = field(default_factory=Config)
    host_memory_bytes: float = 4 * 2**30
    ceiling: int = DEFAULT_CEILING
    predictor: str = "distilbert"
    host: str = "127.0.0.1"
    port: int | None = None  # None: no API
    allow_keyless: bool = False
    record: Path | None = None
    record_text: bool = False
    retention: Retention = field(default_factory=Retention)
    db: str | None = None
    workload: Path | None = None
    traffic: Traffic = field(default_factory=Traffic)
    seed: int = 0
    drain_s: float = 30.0


class Server:
    """It is also the link for a screen in its own process."""

    def __init__(
        self, options: ServerOptions, tell: Callable[[str], None] = lambda _: None
    ) -> None:
        self.options = options
        self.stop_when_idle = False
        self.failure = ""  # of the worker
        self.stopped = threading.Event()
        self.last_words: list[str] = []
        self._commands: queue.SimpleQueue[cmd.Command] = queue.SimpleQueue()
        self._stop_by: float | None = None
        self._rows = self._check(tell)
        with ExitStack() as parts:
            self._open(parts, tell)
            self._parts = parts.pop_all()
        self._feed = self.runtime.hub.subscribe()
        # What was loaded stays for good, so a full collection need not stall a step to walk it.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)  # and with a long queue, a full one is rare
        threading.Thread(target=self._keep, name="keeper", daemon=True).start()

    def take(self) -> list[AnyEvent] | None:
        gone = self.stopped.is_set()
        return self._feed.take() or (None if gone else [])

    def stop_watching(self) -> None:
        self._feed.close()

    def send(self, command: cmd.Command) -> None:
        """Safe from any thread, and from a signal handler."""
        self._commands.put(command)

    def _check(self, tell: Callable[[str], None]) -> list[Row]:
        """Whatever can be refused before the model takes its time to load."""
        options = self.options
        find_policy(options.settings.policy)
        exposed = options.port is not None and not is_loopback(options.host)
        if exposed and not options.config.keys and not options.allow_keyless:
            raise InferQueueError(
                f"Anyone who can reach {options.host} could use this server, since it has no keys. "
                "Make one with `iq-console key`, or pass --allow-keyless."
            )
        if options.predictor not in ("distilbert", "prompt-length"):
            from scheduler.predictors.head import Head

            Head.load(Path(options.predictor))
        if options.db:
            from scheduler.telemetry.postgres.connection import check_url

            check_url(options.db)
        rows = read_workload(options.workload, tell) if options.workload else []
        if rows:
            schedule(rows, options.traffic, options.seed)
        return rows

    def _open(self, parts: ExitStack, tell: Callable[[str], None]) -> None:
        """The parts close in the reverse of this order."""
        options, state_dir = self.options, self.options.state_dir
        lock, unwritable = None, ""
        try:
            lock = StateLock(state_dir)
            parts.callback(lock.close)
        except OSError as error:
            unwritable = explain(error)
        if options.record:
            check_target(options.record)
        listener = None
        if options.port is not None:
            listener = parts.enter_context(bind(options.host, options.port))
        tell(f"Loading {options.engine.model or 'the default model'}...")
        engine, kv_tokens = open_engine(options.engine)
        pause = engine.pause
        host_tokens = int(options.host_memory_bytes / pause.unit_bytes) if pause else None
        self.runtime = runtime = Runtime(
            engine,
            replace(options.settings, kv_tokens=kv_tokens, host_tokens=host_tokens),
            ceiling=options.ceiling,
            address=address_of(listener) if listener else "",
        )
        hub = runtime.hub
        if lock is not None:
            lock.describe(f"{engine.info.name} on {hub.header.address or 'no port'}")
            try:
                parts.callback(ControlSocket(state_dir, hub, self.send).close)
            except OSError as error:
                unwritable = explain(error)
        if unwritable:
            text = f"{unwritable}: cannot use {state_dir}, so attach and stop will not work."
            hub.status("state", False, text)
        folder = state_dir / "recordings"
        self.recorder = Recorder(
            hub, options.record, folder, options.record_text, options.retention
        )
        parts.callback(self._close_recorder)
        if options.db:
            self._open_mirror(parts, options.db)
        self._metrics = Metrics(hub)
        if listener is not None:
            app = make_app(runtime, options.config, self._metrics, is_loopback(options.host))
            parts.callback(HttpServer(app, listener, hub).close)
        parts.callback(runtime.close)
        learns = engine.source == "real" and lock is not None
        learned_in = state_dir if learns else None
        runtime.start_predictor(
            Brief(options.predictor, engine.info.name, learned_in, spare_gpu_bytes(engine))
        )
        self.driver = Driver(runtime, options.seed)
        parts.callback(self.driver.close)

    def _open_mirror(self, parts: ExitStack, url: str) -> None:
        from scheduler.telemetry.postgres.mirror import Mirror

        mirror = Mirror(url, self.runtime.hub, self.recorder, self.options.record_text)

        def close() -> None:
            mirror.close()
            if mirror.trouble:
                self.last_words.append(
                    f"The database lacks the end of this run. {mirror.trouble} Add it later with "
                    f"`iq-console import {self.recorder.path} --db URL`."
                )

        parts.callback(close)

    def _close_recorder(self) -> None:
        self.recorder.close()
        self.last_words.append(self.recorder.trouble or f"Recorded to {self.recorder.path}")

    def _keep(self) -> None:
        runtime = self.runtime
        try:
            while not self._is_done():
                with suppress(queue.Empty):
                    command = self._commands.get(timeout=_CHORES_S)
                    try:
                        self._perform(command)
                    except Exception as error:  # no command may end the server
                        runtime.hub.log("error", str(error))
                runtime.watch()
                self._metrics.update()
                for level, text in engine_messages(runtime.engine):
                    runtime.hub.log("info" if level == "warning" else level, f"llama.cpp: {text}")
                if self._rows and runtime.ready and self._stop_by is None:
                    self.driver.play(self._rows, self.options.traffic, self.options.seed)
                    self._rows = []
        finally:
            try:
                self.failure = runtime.failure
                self._parts.close()
            finally:
                self.stopped.set()

    def _is_done(self) -> bool:
        idle = not self.runtime.in_flight
        if self._stop_by is not None:
            return idle or time.monotonic() >= self._stop_by
        return (
            self.stop_when_idle
            and not self._rows
            and self.driver.idle
            and not self.runtime.in_flight
        )

    def _perform(self, command: cmd.Command) -> None:
        runtime, driver = self.runtime, self.driver
        match command:
            case cmd.SetPolicy(policy):
                runtime.steer(policy=policy)
                runtime.mark("policy", f"policy {policy}")
            case cmd.SetDial(dial):
                runtime.steer(dial=dial)
                runtime.mark("dial", f"boost's dial at {dial:g}")
            case cmd.Hold(held):
                runtime.steer(held=held)
                runtime.mark("hold", "admission held" if held else "admission released")
            case cmd.SetTraffic(per_s):
                driver.steady(per_s)
                runtime.steer(traffic_per_s=per_s)
                runtime.mark(
                    "traffic", f"steady traffic at {per_s:.2g}/s" if per_s else "traffic off"
                )
            case cmd.Burst(again=True):
                runtime.mark("burst", f"burst of {driver.repeat_burst()}, again")
            case cmd.Burst(size, mix, workload):
                rows = read_workload(Path(workload).expanduser()) if workload else []
                runtime.mark("burst", f"burst of {size} {'from a file' if rows else mix}")
                driver.burst(size, mix, rows)
            case cmd.Prompt(text):
                runtime.mark("prompt", "a typed prompt")
                driver.type(text)
            case cmd.Cancel(id):
                runtime.cancel(id, "operator")
                runtime.mark("cancel", f"cancel #{id}")
            case cmd.MoveToFront(id):
                runtime.move_to_front(id)
                runtime.mark("front", f"#{id} to the front")
            case cmd.Stop(drain_s):
                self._stop(self.options.drain_s if drain_s is None else drain_s)

    def _stop(self, drain_s: float) -> None:
        by = time.monotonic() + drain_s
        self._stop_by = min(by, self._stop_by or by)
        self.driver.close()
        self.runtime.steer(draining=True, held=False, traffic_per_s=0.0)
        self.runtime.mark("stop", f"stopping; what is in flight has {drain_s:g} s")

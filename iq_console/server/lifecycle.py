"""Starts a server's parts in order, runs its control loop, and shuts the parts down in reverse.

The parts are the state directory, the HTTP server, the scheduler's `Service` with its models, and
the stores that follow the event stream: the usage record, the recording and PostgreSQL.
"""

from __future__ import annotations

import gc
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from iq_console.api.app import StartupGuard, make_app
from iq_console.api.http_server import HttpServer, bind_socket, socket_address
from iq_console.server.config_reload import ConfigReloader
from iq_console.server.lock_and_socket_watchdog import StateDirectory
from iq_console.server.operator_command_handler import OperatorCommandHandler
from iq_console.server.operator_command_types import Command, Stop
from iq_console.server.options import ServerOptions
from iq_console.server.saved_operator_choices import ChoicesFile
from iq_console.server.startup_checks import CheckedInputs, check_options
from scheduler.cluster.startup import serve_on_cluster
from scheduler.core.events import AnyEvent
from scheduler.models.hardware.host_memory_limits import (
    HostMemoryBudget,
    tune_malloc_to_release_memory,
)
from scheduler.predictors.subprocess_messages import PredictorSetup
from scheduler.serving.in_process_startup import serve_locally
from scheduler.serving.service import Service
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from scheduler.telemetry.recordings.recorder import Recorder, check_record_path
from scheduler.telemetry.usage.live_writer import UsageWriter
from workloads.traffic.load_generator import LoadGenerator

if TYPE_CHECKING:
    from scheduler.telemetry.postgres.live_mirror import PostgresMirror

_HOUSEKEEPING_INTERVAL_S = 0.25
_LOAD_POLL_S = 0.05  # While the models load, a stop is looked for this often.

ShowMessage = Callable[[str], None]  # It shows the operator a line of progress, or a warning.


class Server:
    """A whole InferQueue server in this process.

    `start` loads the models, and leaves a control thread to carry out commands until a `Stop`.
    The server is also the `ServerLink` of a console that runs in the same process.
    """

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.stop_when_idle = False  # Once set, the server stops when it has no more work.
        self.stopped = threading.Event()
        self.failure = ""  # The cause, if the server had to stop by itself.
        self.exit_messages: list[str] = []  # Lines to show the operator after the stop.
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._postgres: PostgresMirror | None = None

    def start(self, report: ShowMessage = lambda _: None) -> bool:
        """Loads the models and starts serving. Returns False if a stop came during the load.

        A load cannot be interrupted, so in that case it goes on until the process ends.
        """
        inputs = check_options(self.options, report)
        self._unsent_workload = inputs.workload
        tune_malloc_to_release_memory()
        with ExitStack() as parts:
            if not self._start_parts(parts, inputs, report):
                return False
            self._parts = parts.pop_all()
        self._subscription = self.service.bus.subscribe()
        # A full garbage collection stalls a step. Freezing keeps it from walking all that has been
        # loaded, and the high thresholds make it rare even under a long queue.
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        threading.Thread(target=self._run_control_loop, name="commands", daemon=True).start()
        return True

    def send(self, command: Command) -> None:
        """Queues a command. This is safe to call from any thread, and from a signal handler."""
        self._commands.put(command)

    def take_events(self) -> list[AnyEvent] | None:
        """Returns the events since the last call, or None once the server has stopped."""
        stopped = self.stopped.is_set()  # This is read first, so that no last event is missed.
        events = self._subscription.take()
        return None if stopped and not events else events

    def unsubscribe(self) -> None:
        """Stops collecting events for `take_events`, once this process's console has closed."""
        self._subscription.close()

    # Starting

    def _start_parts(self, parts: ExitStack, inputs: CheckedInputs, report: ShowMessage) -> bool:
        """Starts every part of the server. Returns False if told to stop while the models load.

        Each part is registered with `parts`, which closes them in reverse order. The state
        directory is locked and the HTTP port is bound before the models load. So a second server
        fails at once, and a client gets a 503 during the load rather than no answer.
        """
        options = self.options
        self._state_dir = parts.enter_context(closing(StateDirectory(options.state_dir, self.send)))
        if options.record:
            check_record_path(options.record)
        # The stores close after the service, so that they get its last events.
        stores = parts.enter_context(ExitStack())

        first_model = inputs.model_specs[0].engine.model
        startup_guard = StartupGuard("mock" if first_model == "mock" else "real")
        address = ""
        if options.port is not None:
            listener = parts.enter_context(bind_socket(options.host, options.port))
            parts.callback(HttpServer(startup_guard, listener, self._log_http_error).close)
            address = socket_address(listener)
        usage = UsageWriter(options.state_dir, report)
        stores.callback(self._close_usage_record, usage)

        report(f"Loading {first_model or 'the default model'}...")
        service = self._load_service(inputs, address, report)
        if service is None:
            return False
        parts.callback(service.close)
        self.service = service
        self._state_dir.attach_bus(service.bus)
        self._start_stores(stores, usage)
        self._start_predictor()

        self._load_generator = parts.enter_context(closing(LoadGenerator(service, options.seed)))
        self._config_reloader = ConfigReloader(
            options, service, inputs.authenticator, inputs.choices_file
        )
        self._command_handler = OperatorCommandHandler(
            service, self._load_generator, self._config_reloader, inputs.choices_file
        )
        self._restore_choices(inputs.choices_file, report)
        startup_guard.app = make_app(service, inputs.authenticator, self._metrics)
        return True

    def _load_service(
        self, inputs: CheckedInputs, address: str, report: ShowMessage
    ) -> Service | None:
        """Loads the models on another thread. Returns None if a stop comes first."""
        options = self.options
        serve = partial(serve_on_cluster, options.cluster) if options.cluster else serve_locally
        overrides = inputs.choices_file.overrides(options)
        loaded = Future[Service]()

        def load() -> None:
            try:
                service = serve(
                    inputs.model_specs,
                    msgspec.structs.replace(options.settings, **overrides),
                    host_memory=HostMemoryBudget(options.host_memory_bytes),
                    max_output_tokens=options.max_output_tokens,
                    address=address,
                )
                loaded.set_result(service)
            except Exception as error:  # The thread that waits raises it again.
                loaded.set_exception(error)

        threading.Thread(target=load, name="loader", daemon=True).start()
        return loaded.result() if self._wait_unless_stopped(loaded, report) else None

    def _wait_unless_stopped(self, loaded: Future[Service], report: ShowMessage) -> bool:
        """Waits for the models to load, or returns False if a `Stop` command comes first.

        Any other command that arrives meanwhile is put back in the queue once the load ends.
        """
        postponed = []
        started_at = time.monotonic()
        minutes = 0
        while not wait([loaded], _LOAD_POLL_S).done:
            if time.monotonic() - started_at > 60 * (minutes + 1):
                minutes += 1
                report(f"Still loading after {minutes} min. Ctrl-C or `iq-console stop` ends it.")
            while not self._commands.empty():
                command = self._commands.get()
                if isinstance(command, Stop):
                    return False
                postponed.append(command)
        for command in postponed:
            self.send(command)
        return True

    def _start_stores(self, stores: ExitStack, usage: UsageWriter) -> None:
        """Starts the consumers of events: usage totals, recording, PostgreSQL and metrics."""
        options = self.options
        bus = self.service.bus
        usage.start(bus)
        self.recorder = Recorder(
            bus,
            options.record,
            options.state_dir / "recordings",
            options.record_text,
            options.retention,
            may_prune=lambda: usage.old_runs_counted,
        )
        stores.callback(self._close_recorder)
        if options.db:
            from scheduler.telemetry.postgres.live_mirror import PostgresMirror

            self._postgres = PostgresMirror(options.db, bus, self.recorder, options.record_text)
            stores.callback(self._close_postgres, self._postgres)
        self._metrics = PrometheusMetrics(bus)
        if bus.header.source == "real" and not options.cluster:
            from scheduler.backends.llama.bindings import abort_listeners

            abort_listeners.append(self._record_abort)
            stores.callback(abort_listeners.remove, self._record_abort)

    def _start_predictor(self) -> None:
        """Starts the process that predicts answer lengths.

        What it learns is saved to disk only if the model is real, and not the mock.
        """
        service = self.service
        saves_learning = service.bus.header.source == "real" and self._state_dir.writable
        state_dir = self.options.state_dir if saves_learning else None
        model_name = service.catalog.models[0].codec.card.name
        service.start_predictor(PredictorSetup(self.options.predictor, model_name, state_dir))

    def _restore_choices(self, choices_file: ChoicesFile, report: ShowMessage) -> None:
        """Restores the operator's blocks on starting certain tenants' requests, after a restart.

        It prints their names, and any scheduling settings kept from the console of the previous
        run.
        """
        overrides = choices_file.overrides(self.options)
        if overrides:
            kept = " and ".join(f"{name} {value}" for name, value in overrides.items())
            report(f"Keeping {kept}, as chosen in the console. A flag overrides that.")
        held_tenants = choices_file.choices.held_tenants
        if held_tenants:
            self.service.set_controls(held_tenants=held_tenants)
            report(f"Still holding {', '.join(held_tenants)}. The People view releases them.")

    def _log_http_error(self, text: str) -> None:
        if hasattr(self, "service"):  # The HTTP server starts before there is an event bus.
            self.service.bus.log("error", text)

    def _record_abort(self, cause: str) -> None:
        """Writes the cause of a llama.cpp abort to the event log, just before the process dies."""
        self.service.bus.log("error", cause)
        self.recorder.flush()

    # Running

    def _run_control_loop(self) -> None:
        """Runs the operator's commands and periodic upkeep until a stop, then shuts down."""
        try:
            while not self._should_stop():
                self._handle_next_command()
                self._do_housekeeping()
        finally:
            try:
                self.failure = self.service.failure
                self._parts.close()
            finally:
                self.stopped.set()

    def _handle_next_command(self) -> None:
        try:
            command = self._commands.get(timeout=_HOUSEKEEPING_INTERVAL_S)
        except queue.Empty:
            return
        try:
            self._command_handler.handle(command)
        except Exception as error:  # No command may bring the server down.
            self.service.bus.log("error", str(error))

    def _do_housekeeping(self) -> None:
        self._state_dir.recreate_if_removed()
        self._config_reloader.poll()
        if self._postgres is not None:
            self._postgres.check_responsive()
        self._metrics.update()
        stopping = self._command_handler.stop_deadline is not None
        if self._unsent_workload and self.service.ready and not stopping:
            options = self.options
            self._load_generator.play_workload(self._unsent_workload, options.traffic, options.seed)
            self._unsent_workload = []

    def _should_stop(self) -> bool:
        if self.service.failure:
            return True
        deadline = self._command_handler.stop_deadline
        if deadline is not None:
            return not self.service.in_flight or time.monotonic() >= deadline
        # The order matters: a workload's last request is in flight before it counts as sent.
        return (
            self.stop_when_idle
            and not self._unsent_workload
            and self._load_generator.workload_sent
            and not self.service.in_flight
        )

    # Closing

    def _close_postgres(self, postgres: PostgresMirror) -> None:
        postgres.close()
        if postgres.error:
            self.exit_messages.append(
                f"The database lacks the end of this run. {postgres.error} Add it later with "
                f"`iq-console import {self.recorder.path} --db URL`."
            )

    def _close_recorder(self) -> None:
        self.recorder.close()
        self.exit_messages.append(self.recorder.error or f"Recorded to {self.recorder.path}")

    def _close_usage_record(self, usage: UsageWriter) -> None:
        usage.close()
        if usage.error:
            self.exit_messages.append(f"{usage.error} The next start counts from the recording.")

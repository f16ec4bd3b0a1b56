"""Starts a server's parts in order, and closes them in reverse.

The parts are the state directory, the HTTP server, the scheduler's `Service` with its models, and
the stores that follow the event stream. In a restart, the new server starts its parts under the
direction of a `Predecessor`, and the old one closes its own once it has handed over.
"""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial

import msgspec
from starlette.types import ASGIApp

from iq_console.api.access.token_budgets import TokenBudgets
from iq_console.api.adopted_requests import AdoptedRequests
from iq_console.api.app import StartupGuard, make_app
from iq_console.api.colleagues.request_history import RequestHistory
from iq_console.api.colleagues.routes import colleague_routes
from iq_console.api.http_server import HttpServer, bind_socket, socket_address
from iq_console.api.queue_positions import QueuePositions
from iq_console.api.stored_responses.disk_mirror import DiskMirror
from iq_console.api.stored_responses.store import ResponseStore
from iq_console.api.submit_and_receive import ActiveRequest
from iq_console.server.access_metrics import AccessMetrics
from iq_console.server.config_reload import ConfigReloader
from iq_console.server.event_stores import EventStores
from iq_console.server.lock_and_socket_watchdog import StateDirectory
from iq_console.server.operator_command_handler import OperatorCommandHandler
from iq_console.server.operator_command_types import Command, Stop
from iq_console.server.options import ServerOptions
from iq_console.server.parent_process import messages as parent_msg
from iq_console.server.parent_process.link import ParentLink
from iq_console.server.restart.new_server import Predecessor
from iq_console.server.restart.serving_parts import ServingParts
from iq_console.server.saved_operator_choices import ChoicesFile
from iq_console.server.startup_checks import CheckedInputs, check_options, wait_for_upstream_models
from scheduler.cluster.startup import serve_on_cluster
from scheduler.models.hardware.host_memory_limits import (
    HostMemoryBudget,
    tune_malloc_to_release_memory,
)
from scheduler.models.image_decoding import keep_digest_key_in
from scheduler.predictors.subprocess_messages import PredictorSetup
from scheduler.serving.in_process_startup import serve_locally
from scheduler.serving.service import Service
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from workloads.traffic.load_generator import LoadGenerator

_LOAD_POLL_S = 0.05  # While the models load, a stop is looked for this often.
_ALIVE_INTERVAL_S = 1.0

ShowMessage = Callable[[str], None]  # It shows the operator a line of progress, or a warning.


class ServerParts:
    """The parts of one server, which exist once `start` has returned True."""

    def __init__(
        self,
        options: ServerOptions,
        parent: ParentLink | None,
        commands: queue.SimpleQueue[Command],
    ) -> None:
        """`commands` is the queue of the operator's commands, which the control loop reads."""
        self.responses = ResponseStore()
        self.http: HttpServer | None = None
        self.predecessor: Predecessor | None = None
        self._options = options
        self._parent = parent
        self._commands = commands
        self._is_first_run = parent is None or parent.is_first
        self._bus: EventBus | None = None  # The HTTP server starts before there is an event bus.
        self._relaying_parts: ExitStack | None = None
        self._said_alive_s = 0.0

    def start(self, report: ShowMessage) -> bool:
        """Checks the options and starts the parts. Returns False if told to stop meanwhile."""
        self._show_message = report
        if self._parent is not None and "predecessor" in self._parent.descriptors:
            self.predecessor = Predecessor(self._parent.descriptors.pop("predecessor"))
            self._show_message = self.predecessor.report
        inputs = check_options(self._options, self._report)
        self.unsent_workload = inputs.workload if self._is_first_run else []
        self.tls = inputs.tls
        tune_malloc_to_release_memory()
        with ExitStack() as parts:
            if not self._start_parts(parts, inputs):
                return False
            self._parts = parts.pop_all()
        self._show_message = report
        self.tell_parent(parent_msg.Started())
        return True

    def close(self, relaying_parts: ExitStack | None = None) -> None:
        """Closes the parts. After a handover, those that clients need go to `relaying_parts`."""
        self._relaying_parts = relaying_parts
        self._parts.close()

    def _close_after_relaying(self, close: Callable[[], None]) -> None:
        """Closes a part that clients need, at once or else after a restart's last relayed token."""
        if self._relaying_parts is None:
            close()
        else:
            self._relaying_parts.callback(close)

    def _report(self, text: str) -> None:
        self._show_message(text)

    def _start_parts(self, parts: ExitStack, inputs: CheckedInputs) -> bool:
        """Starts every part of the server. Returns False if told to stop while the models load.

        Each part is registered with `parts`, which closes them in reverse order. The state
        directory is locked and the HTTP port is bound before the models load. So a second server
        fails at once, and a client gets a 503 during the load rather than no answer.
        """
        options = self._options
        predecessor = self.predecessor
        if predecessor is not None:
            inputs = inputs._replace(model_specs=predecessor.check(options, inputs.model_specs))
            parts.callback(self._close_after_relaying, predecessor.close)
        state_dir = StateDirectory(options.state_dir, self._commands.put, self._parent)
        self.state_dir = parts.enter_context(closing(state_dir))
        keep_digest_key_in(options.state_dir)
        # The stores close after the service, so that they get its last events.
        stores = EventStores(options, self._is_first_run, self._report)
        self.stores = parts.enter_context(closing(stores))

        is_mock = any(spec.is_mock for spec in inputs.model_specs)
        startup_guard = StartupGuard("mock" if is_mock else "real")
        address = self._start_http(parts, startup_guard)
        if predecessor is None:
            self._open_to_clients()
            for spec in inputs.model_specs[:1]:
                self._report(f"Loading {spec.description}...")
        else:
            predecessor.wait_for_memory()
            self._report("loading the models")  # `restart` lists this among its steps.

        service = self._load_service(inputs, address)
        if service is None:
            return False
        parts.callback(service.close)
        self.service = service
        self._bus = service.bus
        if predecessor is not None:
            predecessor.check_catalog(service.catalog)
        stores.start(service.bus)
        if options.disk_cache:
            warn = partial(service.bus.log, "warning")
            parts.callback(DiskMirror(self.responses, options.disk_cache, warn).close)
        self._watch_for_aborts(parts)
        if predecessor is None:  # This precedes the API, or /health would be ready for a moment.
            self.start_predictor()
        self._start_controls(parts, inputs)
        startup_guard.app = self._make_api(inputs)
        self._begin_run(inputs.choices_file)
        return True

    def _start_http(self, parts: ExitStack, startup_guard: StartupGuard) -> str:
        """Starts the HTTP thread, which accepts no connections yet, and returns its address."""
        options = self._options
        if options.port is None:
            return ""
        parent = self._parent
        if parent is not None and "listener" in parent.descriptors:
            listener = socket.socket(fileno=parent.descriptors.pop("listener"))
        else:
            listener = bind_socket(options.host, options.port)
            if parent is not None:
                parent.keep("listener", listener.fileno())
        tls_context = self.tls.watcher.context if self.tls.watcher else None
        self.http = HttpServer(startup_guard, listener, self._log_http_error, tls_context)
        parts.callback(self._close_after_relaying, self.http.close)
        if not self._is_first_run:  # These clients were being served, and would rather wait.
            self.http.hold_new_posts()
        return socket_address(listener)

    def _open_to_clients(self) -> None:
        self.state_dir.listen()
        if self.http is not None:
            self.http.start_accepting()

    def _load_service(self, inputs: CheckedInputs, address: str) -> Service | None:
        """Loads the models on another thread. Returns None if a stop comes first."""
        options = self._options
        serve_here = partial(
            serve_locally,
            engine=options.engine_runs_in,
            disk_cache=options.disk_cache,
            inherited_cache=self._parent.cache_file if self._parent else None,
        )
        overrides = inputs.choices_file.overrides(options)
        loaded = Future[Service]()

        def load() -> None:
            try:
                model_specs = inputs.model_specs or wait_for_upstream_models(
                    options, self._report, forever=not self._is_first_run
                )
                serve = serve_here
                if options.cluster and not all(spec.upstreams for spec in model_specs):
                    serve = partial(serve_on_cluster, options.cluster)
                service = serve(
                    model_specs,
                    msgspec.structs.replace(options.settings, **overrides),
                    host_memory=HostMemoryBudget(options.host_memory_bytes),
                    max_output_tokens=options.max_output_tokens,
                    address=address,
                    tls=self.tls.watcher is not None,
                    loop=self.http.loop if self.http else None,
                )
                loaded.set_result(service)
            except Exception as error:  # The thread that waits raises it again.
                loaded.set_exception(error)

        threading.Thread(target=load, name="loader", daemon=True).start()
        return loaded.result() if self._wait_unless_stopped(loaded) else None

    def _wait_unless_stopped(self, loaded: Future[Service]) -> bool:
        """Waits for the models to load, or returns False if a `Stop` command comes first.

        Any other command that arrives meanwhile is put back in the queue once the load ends.
        """
        postponed = []
        started_at = time.monotonic()
        minutes = 0
        while not wait([loaded], _LOAD_POLL_S).done:
            if time.monotonic() - started_at > 60 * (minutes + 1):
                minutes += 1
                how = "Ctrl-C or `iq-console stop` ends it."
                self._report(f"Still loading after {minutes} min. {how}")
            self.say_alive(is_serving=False)
            while not self._commands.empty():
                command = self._commands.get()
                if isinstance(command, Stop):
                    self.tell_parent(parent_msg.Stopping())
                    return False
                postponed.append(command)
        for command in postponed:
            self._commands.put(command)
        return True

    def _start_controls(self, parts: ExitStack, inputs: CheckedInputs) -> None:
        """Sets up what carries out the operator's commands, and the edits of the config."""
        service = self.service
        choices_file = inputs.choices_file
        self.load_generator = LoadGenerator(service, self._options.seed)
        parts.callback(self._close_after_relaying, self.load_generator.close)
        self.config_reloader = ConfigReloader(
            self._options, service, inputs.authenticator, choices_file
        )
        self.command_handler = OperatorCommandHandler(
            service, self.load_generator, self.config_reloader, choices_file
        )
        self._restore_choices(choices_file)

    def _make_api(self, inputs: CheckedInputs) -> ASGIApp:
        service = self.service
        authenticator = inputs.authenticator
        self.metrics = PrometheusMetrics(service.bus)
        active: dict[str, ActiveRequest] = {}
        adopted = AdoptedRequests(service, authenticator, active)
        positions = QueuePositions(service)
        self.serving = ServingParts(
            service, self.http, authenticator, self.responses, adopted, positions
        )
        self.budgets = TokenBudgets(service, authenticator, self.stores.usage.meter)
        self.metrics.add_collector(
            AccessMetrics(
                lambda: self.config_reloader.options.config, self.budgets, self.tls.watcher
            )
        )
        recordings = self._options.state_dir / "recordings"
        history = RequestHistory(recordings, self.stores.recorder, service.bus)
        service.on_close.callback(history.close)
        routes = colleague_routes(service, authenticator, active, positions, self.budgets, history)
        return make_app(
            service,
            authenticator,
            self.metrics,
            self.responses,
            active,
            self.budgets,
            positions,
            routes,
        )

    def _begin_run(self, choices_file: ChoicesFile) -> None:
        """Starts to serve, after taking over from the old server if this is a restart."""
        predecessor = self.predecessor
        parent = self._parent
        if predecessor is not None and parent is not None:
            predecessor.take_over(self.serving, self._commands.put)
            choices_file.reload()  # The operator may have changed something during the restart.
            self.service.set_controls(**choices_file.overrides(self._options))
            self.stores.recorder.flush()
            self.stores.usage.read_other_runs()
            parent.take_over_stderr()
            self._open_to_clients()
            self.service.publish_mark("restart", "took over from the previous run")
        self.tls.poll(self._options.config, self.service.bus)
        self.state_dir.attach_bus(self.service.bus)
        if self.http is not None:
            self.http.release_held_requests()
        if predecessor is not None:
            predecessor.announce_serving()
        if parent is not None and parent.crash:
            text = f"started again after a crash. {parent.crash}"
            self.service.bus.set_status("server", False, text)

    def start_predictor(self) -> None:
        """Starts the process that predicts answer lengths.

        What it learns is saved to disk only if the model is real, and not the mock.
        """
        service = self.service
        saves_learning = service.bus.header.source == "real" and self.state_dir.writable
        state_dir = self._options.state_dir if saves_learning else None
        model_name = service.catalog.models[0].codec.card.name
        setup = PredictorSetup(self._options.predictor, model_name, state_dir)
        service.start_predictor(setup, delays_ready=self._is_first_run)

    def _restore_choices(self, choices_file: ChoicesFile) -> None:
        """Restores the operator's blocks on starting certain tenants' requests, after a restart.

        It prints their names, and any scheduling settings kept from the console of the previous
        run.
        """
        overrides = choices_file.overrides(self._options)
        if overrides:
            kept = " and ".join(f"{name} {value}" for name, value in overrides.items())
            self._report(f"Keeping {kept}, as chosen in the console. A flag overrides that.")
        held_tenants = choices_file.choices.held_tenants
        if held_tenants:
            self.service.set_controls(held_tenants=held_tenants)
            self._report(f"Still holding {', '.join(held_tenants)}. See `iq-console status`.")

    def _log_http_error(self, text: str) -> None:
        if self._bus is not None:
            self._bus.log("error", text)

    def _watch_for_aborts(self, parts: ExitStack) -> None:
        models = self.service.catalog.local_models
        if any(model.source == "real" for model in models) and not self._options.cluster:
            from scheduler.backends.llama.bindings import abort_listeners

            abort_listeners.append(self.record_abort)
            parts.callback(abort_listeners.remove, self.record_abort)

    def record_abort(self, cause: str) -> None:
        """Gives the cause of a crash to the recording and the parent, as the process dies."""
        self.service.bus.log("error", cause)
        self.stores.recorder.flush()
        self.tell_parent(parent_msg.Aborting(cause))

    def tell_parent(self, message: parent_msg.ToParent) -> None:
        if self._parent is not None:
            self._parent.send(message)

    def say_alive(self, is_serving: bool) -> None:
        """Tells the parent process, which tells systemd's watchdog, that this server responds."""
        if time.monotonic() - self._said_alive_s >= _ALIVE_INTERVAL_S:
            self._said_alive_s = time.monotonic()
            self.tell_parent(parent_msg.Alive(is_serving))

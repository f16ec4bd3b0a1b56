"""Drives the dispatcher and the replicas' schedulers by hand, on a virtual clock.

`Rig.step` runs one whole round. A test that wants late messages calls its parts instead: `decide`,
`deliver_commands`, `run_step` and `deliver_stats`.
"""

import math
from array import array
from collections import Counter, deque
from functools import partial
from typing import NamedTuple

import pytest
from fakes.kv_checking_engine import KVCheckingEngine
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import UNIT_COST, StepWork
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.kvcache.usage_by_conversation import cache_usage
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.replicas.model_instance import LoadedModelInfo, instance_name
from scheduler.core.replicas.model_swap_coordination import SWAP_CHECK_S
from scheduler.core.request import Prompt
from scheduler.core.routing.prefix_affinity import PromptFingerprint, block_hashes
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.scheduler_commands import AddRequest, LoadModel, MigrateRequest, UnloadModel
from scheduler.core.settings import Settings
from scheduler.core.step_plan import StepPlan
from scheduler.policies import BASELINES, LIVE
from scheduler.simulation.simulated_replica import GroundTruth, SimulatedBackend

# Every answer is this one token, repeated.
ANSWER_TOKEN = 7
# A test fails once it has waited this many steps for something to happen.
_MAX_STEPS = 50_000


def seeds(count):
    """Returns seeds to parametrize a test by. `make quick` runs only the first fifth of them."""
    return [pytest.param(n, marks=pytest.mark.slow if n >= count / 5 else ()) for n in range(count)]


class Channel:
    """The messages that are on their way between the dispatcher and one replica."""

    def __init__(self):
        self.commands = deque()  # Each is paired with the instance that it is for.
        self.reports = deque()  # Each is a call to make on the dispatcher.


class RigInstance:
    """One model on one replica: a real scheduler, a simulated backend and a checking engine."""

    def __init__(self, replica, model, settings, cost, truth, channel):
        self.replica = replica
        self.model = model
        self.name = instance_name(replica, model)
        self.channel = channel
        self.scheduler = Scheduler(replica, settings, LIVE | BASELINES, cost)
        self.view = self.scheduler.view
        self.backend = SimulatedBackend(cost, truth)
        self.engine = KVCheckingEngine(settings)
        self.loaded_at_s = math.inf  # When the load that is under way will end.


class _PromptText(NamedTuple):
    tokens: list | None
    scope: str
    last_message_end: int


class Rig:
    """A dispatcher and its replicas. `instance`, `replica_view` and `backend` are the first's."""

    def __init__(self, policy="boost", cost=UNIT_COST, replicas=1, **settings):
        self.settings = Settings(policy=policy, **settings)
        self.cost = cost
        self.dispatcher = Dispatcher(self.settings, (LIVE | BASELINES)[policy], cost)
        self.now = 0.0
        self.last_id = 0
        self.events = []
        self.instances = {}
        self._truth = GroundTruth()
        self._prompts = {}
        self._tool_callers = set()
        self._kv_payloads = {}  # By request, the KV state that is migrating.
        self._events_by_type = {}
        for number in range(1, replicas + 1):
            self.start_replica(str(number))
        self.instance = next(iter(self.instances.values()))
        self.replica_view = self.instance.view
        self.backend = self.instance.backend

    def start_replica(self, name, cost=None, kv_format="", **sizes):
        """Starts a replica, with the first model loaded. `sizes` override the rig's settings."""
        settings = replace(self.settings, **sizes)
        channel = Channel()
        models = [model.name for model in settings.models] or [""]
        for model in models:
            instance = RigInstance(name, model, settings, cost or self.cost, self._truth, channel)
            instance.scheduler.loaded = model == models[0]
            self.instances[instance.name] = instance
        info = LoadedModelInfo(settings.kv_tokens, settings.pause, kv_format)
        self.dispatcher.add_replica(name, info)
        if cost:
            self.dispatcher.set_cost(name, "", cost)

    def add(
        self,
        output,
        guess=None,
        prompt=10,
        tokens=None,
        scope="",
        key="",
        last_message_end=0,
        calls=False,
        **arrival_fields,
    ):
        """Submits a request whose answer will have `output` tokens, and returns its id.

        `guess` is its predicted length. With `tokens` it goes through the prefix cache, and `key`
        may name its conversation. If it `calls`, its answer ends in a tool call.
        """
        self.last_id += 1
        id = self.last_id
        if calls:
            self._tool_callers.add(id)
        prompt = len(tokens) if tokens else prompt
        self.backend.last_cell[id] = prompt + output - 1
        self._prompts[id] = _PromptText(tokens, scope, last_message_end)
        max_tokens = max(1, self.settings.kv_tokens - prompt)
        arrival = ev.Arrived(
            t=self.now, id=id, prompt_tokens=prompt, max_tokens=max_tokens, **arrival_fields
        )
        cached = PromptFingerprint(scope, block_hashes(tokens), key) if tokens else 0
        guess = guess or LengthDistribution.with_median(output, 0.2)
        self.dispatcher.submit(arrival, guess, "simulated", cached)
        return id

    def set_policy(self, policy, held=False):
        self.dispatcher.set_controls(LIVE[policy], self.settings.dial, held, False)

    def cancel(self, id):
        self.dispatcher.end_request(id, "cancelled", "test", self.now)

    def step(self, after_plan=lambda: None):
        """Runs one round in which every message arrives at once. Returns the first plan."""
        self.decide()
        plans = []
        longest_s = 0.0
        for instance in self.instances.values():
            self.deliver_commands(instance)
            plan, took_s = self.run_step(instance, after_plan)
            self.deliver_stats(instance)
            plans.append(plan)
            longest_s = max(longest_s, took_s)
        if not longest_s and self.settings.models:  # A load or a swap needs time to pass.
            longest_s = SWAP_CHECK_S
        self.now += longest_s
        return plans[0]

    def step_until(self, condition):
        """Steps until a condition holds, which it may do already."""
        for _ in range(_MAX_STEPS):
            if condition():
                return
            self.step()
        raise AssertionError("the condition never held")

    def finish(self):
        """Steps until every request has ended."""
        self.step()
        self.step_until(lambda: not self.dispatcher.requests)

    def events_of(self, kind):
        """Returns the events of one type so far, in a list that later events do not change."""
        seen, found = self._events_by_type.get(kind, (0, []))
        new = [event for event in self.events[seen:] if isinstance(event, kind)]
        if new:
            found = found + new
        self._events_by_type[kind] = (len(self.events), found)
        return found

    def start_of(self, id):
        """Returns the event of a request's first start."""
        return next(start for start in self.events_of(ev.Started) if start.id == id)

    def output_tokens_by_tenant(self):
        """Returns how many tokens each tenant's ended requests have had."""
        tenants = {arrival.id: arrival.tenant for arrival in self.events_of(ev.Arrived)}
        tokens = Counter()
        for ended in self.events_of(ev.Ended):
            tokens[tenants[ended.id]] += ended.output_tokens
        return tokens

    def queue_order(self):
        """Returns the waiting requests' ids in order, after the replicas report cache hits."""
        self.decide()
        for instance in self.instances.values():
            self.deliver_commands(instance)
            self.report_stats(instance)
            self.deliver_stats(instance)
        return [each.id for each in self.dispatcher.queue_positions(self.now, None, quoted=True)]

    def decide(self):
        """Lets the dispatcher decide, and puts its commands on their way."""
        for name, commands in self.dispatcher.decide(self.now).items():
            instance = self.instances[name]
            instance.channel.commands += ((instance, command) for command in commands)
        self.events += self.dispatcher.take_events()

    def deliver_commands(self, instance):
        """Delivers every command that is on its way to this instance's replica."""
        commands = instance.channel.commands
        while commands:
            target, command = commands.popleft()
            match command:
                case LoadModel():
                    load_s = self.dispatcher.find_instance(target.name).settings.load_s
                    target.loaded_at_s = self.now + load_s
                    for model in command.replaces:
                        self._unload(self.instances[instance_name(target.replica, model)])
                case UnloadModel():
                    self._unload(target)
                case AddRequest():
                    self._add_request(target, command)
                case MigrateRequest():
                    target.scheduler.handle(command, self.now)
                    self._copy_kv(target)
                case _:
                    target.scheduler.handle(command, self.now)

    def run_step(self, instance, after_plan=lambda: None, spoil=lambda result: None):
        """Runs one step of one instance, and returns its plan and its time.

        `after_plan` is called before the plan is carried out, and `spoil` may change the result.
        """
        if self.now >= instance.loaded_at_s:
            instance.scheduler.loaded = True
            instance.loaded_at_s = math.inf
            instance.channel.reports.append(partial(self._report_loaded, instance))
        plan = instance.scheduler.schedule(self.now)
        after_plan()
        instance.engine.execute(plan, self._text_of)
        cache_usage(instance.view.kv_cache)  # This raises if the KV cache's counts do not add up.
        plan.steps = 1
        result = instance.backend.finish(instance.backend.begin(plan, 0))
        for id, output in result.requests.items():
            output.tokens = [ANSWER_TOKEN] * output.generated
            output.called_tool = id in self._tool_callers
        spoil(result)
        took_s = result.copy_s + result.engine_s
        instance.scheduler.apply(result, self.now + took_s)
        self.report_stats(instance)
        return plan, took_s

    def report_stats(self, instance):
        """Puts an instance's stats on their way to the dispatcher."""
        stats = instance.scheduler.take_stats()
        instance.channel.reports.append(partial(self.dispatcher.apply_stats, instance.name, stats))

    def deliver_stats(self, instance):
        """Delivers every report that is on its way from this instance's replica."""
        reports = instance.channel.reports
        while reports:
            reports.popleft()()
        self.events += self.dispatcher.take_events()

    def _add_request(self, instance, command):
        id = command.spec.id
        tokens, scope, last_message_end = self._prompts[id]
        prompt = None
        if tokens:
            answer = [ANSWER_TOKEN] * command.resume.generated if command.resume else []
            prompt = Prompt(array("i", tokens + answer), scope, last_message_end)
        instance.scheduler.handle(command, self.now, prompt)
        if command.resume:
            instance.engine.kv_payloads[id] = self._kv_payloads.pop(id, None)
            self._copy_kv(instance)

    def _copy_kv(self, instance):
        """Carries out a migration's export or import at once, as a real replica does."""
        instance.engine.execute(StepPlan(instance.scheduler.take_ops(), [], StepWork()), None)
        self._kv_payloads |= instance.engine.kv_payloads
        instance.engine.kv_payloads.clear()

    def _unload(self, instance):
        instance.scheduler.unload(self.now)
        instance.engine.execute(instance.scheduler.schedule(self.now), self._text_of)
        assert not instance.engine.cells
        self.report_stats(instance)

    def _report_loaded(self, instance):
        load_s = self.dispatcher.find_instance(instance.name).settings.load_s
        info = LoadedModelInfo(self.settings.kv_tokens, self.settings.pause)
        self.dispatcher.model_loaded(instance.name, info, load_s, self.now)

    def _text_of(self, id):
        """Returns a request's cache scope, and the tokens of its prompt and its whole answer."""
        tokens, scope, _ = self._prompts[id]
        if not tokens:  # It shares no prefix, so its id serves as a scope.
            return id, [ANSWER_TOKEN] * self.backend.last_cell[id]
        return scope, tokens + [ANSWER_TOKEN] * (self.backend.last_cell[id] - len(tokens))

"""Replicas with only bytes between them and the service, as on a cluster, and a link to cut."""

import pickle
from functools import cache

from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.replica_messages import CommandBatch, ReplicaPlaced, ReplicaStopped
from scheduler.serving.service import Service
from scheduler.serving.transport.thread_replica import ThreadReplica
from scheduler.serving.worker.worker import WorkerConfig


def over_the_wire(message):
    return pickle.loads(pickle.dumps(message))


def listed(options):
    return ModelRegistry(CatalogBuilder(), [ModelSpec(options)], None)


class Remote:
    """It shares nothing with the service, not even the codec."""

    def __init__(self, options, settings, name, tell):
        self._tell = tell
        self.errands = []
        self._deaf = False
        tell(ReplicaPlaced(f"box-{name}"))
        recipe = WorkerConfig(cache(lambda _: listed(options).find("")), settings)
        self._replica = ThreadReplica(recipe, name, self._pass_on)

    def _pass_on(self, news):
        self._tell(over_the_wire(news))
        if isinstance(news, ReplicaStopped):  # as the relay does, once it has ended the actor
            self._tell(ReplicaStopped("it was told to go"))

    def send(self, errand):
        self.errands.append(errand)
        if not self._deaf:
            self._replica.send(over_the_wire(errand))

    def lose(self):
        """It is given up, and yet goes on working and talking, as one that comes back would."""
        self._deaf = True
        self._tell(ReplicaStopped("its process ended"))

    def end(self):
        self._replica.send(CommandBatch(0.0, shut_down=True))


class Remotes:
    """A replica has the `options` unless its name is among the `others`."""

    def __init__(self, options, settings, **others):
        self._options = options
        self._settings = settings
        self._others = others
        self.named = {}
        self.every = []

    def start(self, name, tell):
        own = self._others.get(f"r{name}", self._options)
        self.named[name] = Remote(own, self._settings, name, tell)
        self.every.append(self.named[name])
        return self.named[name]

    def serve(self, replicas, **more):
        service = Service(
            listed(self._options), self.start, replicas=replicas, clustered=True, **more
        )
        service.remotes = self
        service.on_close.callback(lambda: [one.end() for one in self.every])
        return service

"""Replicas with only bytes between them and the service, as on a cluster, and a link to cut."""

import pickle
from functools import cache

from scheduler.serving.catalog import Wish
from scheduler.serving.library import Library
from scheduler.serving.listings import Listings
from scheduler.serving.messages import Errand, Gone, Landed
from scheduler.serving.replica import LocalReplica
from scheduler.serving.service import Service
from scheduler.serving.worker import Recipe


def over_the_wire(message):
    return pickle.loads(pickle.dumps(message))


def listed(options):
    return Listings(Library(), [Wish(options)], None)


class Remote:
    """It shares nothing with the service, not even the codec."""

    def __init__(self, options, settings, name, tell):
        self._tell, self.errands, self._deaf = tell, [], False
        tell(Landed(f"box-{name}"))
        recipe = Recipe(cache(lambda _: listed(options).find("")), settings)
        self._replica = LocalReplica(recipe, name, self._pass_on)

    def _pass_on(self, news):
        self._tell(over_the_wire(news))
        if isinstance(news, Gone):  # as the relay does, once it has ended the actor
            self._tell(Gone("it was told to go"))

    def send(self, errand):
        self.errands.append(errand)
        if not self._deaf:
            self._replica.send(over_the_wire(errand))

    def lose(self):
        """It is given up, and yet goes on working and talking, as one that comes back would."""
        self._deaf = True
        self._tell(Gone("its process ended"))

    def end(self):
        self._replica.send(Errand(0.0, last=True))


class Remotes:
    """A replica has the `options` unless its name is among the `others`."""

    def __init__(self, options, settings, **others):
        self._options, self._settings, self._others = options, settings, others
        self.named, self.every = {}, []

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

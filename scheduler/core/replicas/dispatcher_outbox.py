"""Buffers the dispatcher's commands and events for its caller, since the dispatcher does no I/O."""

from __future__ import annotations

from collections import defaultdict

from scheduler.core.events import AnyEvent
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.scheduler_commands import AddRequest, Command


class Outbox:
    """The dispatcher's unsent commands for each model on each replica, and unpublished events."""

    def __init__(self) -> None:
        self._commands: defaultdict[str, list[Command]] = defaultdict(list)
        self._events: list[AnyEvent] = []

    def send(self, instance: ModelInstance, command: Command) -> None:
        self._commands[instance.name].append(command)

    def publish(self, event: AnyEvent) -> None:
        self._events.append(event)

    def has_commands_for(self, name: str) -> bool:
        return name in self._commands

    def withdraw_request(self, instance: ModelInstance, id: int) -> None:
        """Removes the `AddRequest` for a request that has ended before the command was sent."""
        commands = self._commands.get(instance.name, [])
        commands[:] = [
            command
            for command in commands
            if not (isinstance(command, AddRequest) and command.spec.id == id)
        ]

    def discard_commands(self, instance: ModelInstance) -> None:
        """Drops the unsent commands for a model whose replica has died."""
        self._commands.pop(instance.name, None)

    def take_commands(self) -> dict[str, list[Command]]:
        """Removes and returns the unsent commands, by the "replica/model" that they are for."""
        commands = dict(self._commands)
        self._commands.clear()
        return commands

    def take_events(self) -> list[AnyEvent]:
        events = self._events
        self._events = []
        return events

"""Expands a periodic task into the steps and callbacks that each of its jobs will carry."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jobctl.model import Call, Schedule
from jobctl.systems.celery.canvas import linked_steps, passed_steps


def timing_text(schedule: object) -> str:
    """Return how a schedule describes itself, on one line. django-celery-beat's takes several."""
    return " ".join(str(schedule).split())


def with_steps(own: Schedule, options: Mapping[str, Any]) -> list[Schedule]:
    """Return the schedule, and a copy of it for each of its steps under that step's name."""
    arguments = [own.body.args, own.body.kwargs] if isinstance(own.body, Call) else []
    found = [own]
    for number, step in enumerate([*linked_steps(options), *passed_steps(arguments)], 1):
        named = step.named(own.id, number)
        found.append(
            replace(
                own,
                id=f"{own.id}#{number}",
                wire_name=str(named.name),
                version=named.version,
                queue=named.queue,
                body=None if step.gets == "unknown" else step.own_call,
            )
        )
    return found

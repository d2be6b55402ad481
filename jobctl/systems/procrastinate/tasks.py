"""What a Procrastinate task takes, for verdicts and for the guard."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jobctl.registry.signatures import Signature
from jobctl.systems.procrastinate.releases import middleware_around


def task_signature(task: Any, worker_options: Mapping[str, Any]) -> Signature | None:
    if not (found := Signature.of(task.func, supplied=int(task.pass_context))):
        return None
    # Procrastinate stores keywords only, so the order of the parameters is free to change.
    positional = found.positional[: found.positional_only]
    # Middleware can change `context.job.task_kwargs`, which the worker reads at the call.
    return replace(found, positional=positional, more_positional=False).behind(
        "its middleware", *middleware_around(task, worker_options)
    )

"""Builds the commands that a row offers. Each selects that row's jobs, and no others."""

from collections.abc import Sequence

from jobctl.common.name_patterns import is_pattern
from jobctl.common.redaction import redact
from jobctl.model import PARKED, Count, Job, State
from jobctl.operations.listing import CauseGroup
from jobctl.operations.restore_source import run_id_in
from jobctl.top.pages import Words

Commands = dict[str, Words | str]

_USE_ITS_JOBS = "No filter selects only this row. Press Enter to choose a job, or go by its cause."
_CANNOT_BE_TYPED = "jobctl would not read this {} as it is stored, so there is no command for it."


def for_name(own: Sequence[Count], namesakes: Sequence[Count]) -> Commands:
    """Return the commands for the parked jobs of a name and version, or else its stalled ones.

    `namesakes` are the counts of the other rows that have this name, or are dispatched by it.
    """
    name, version = own[0].wire_name, own[0].version
    # --version also takes the jobs whose version cannot be read.
    others = [each for each in namesakes if version is None or each.version in (None, version)]
    if states := {each.state for each in own} & PARKED:
        which: Words = ("--state", ",".join(state for state in State if state in states))
        takes_others = any(each.state in states for each in others)
    elif any(each.stalled for each in own):
        which = ("--stalled",)
        takes_others = any(each.stalled for each in others)
    else:
        return {}
    if name is None or takes_others or is_pattern(name) or not _is_literal(name):
        return dict.fromkeys(("requeue", "discard"), _USE_ITS_JOBS)
    if version is not None:
        which = ("--version", str(version), *which)
    return {command: _with_argument(command, name, which) for command in ("requeue", "discard")}


def for_cause(group: CauseGroup) -> Commands:
    if group.cause is None:
        return {}
    which = ("--cause", group.cause, "--state", group.state.value)
    return {command: (command, *which) for command in ("requeue", "discard")}


def for_job(job: Job) -> Commands:
    """Return a job's commands. They name its state, so they take nothing once it has moved on."""
    if job.host_state or (job.state is State.RUNNING and not job.stalled):
        return {}
    if job.id == "-" or not _is_literal(job.id):  # `--id -` reads standard input
        return dict.fromkeys(("requeue", "discard"), _CANNOT_BE_TYPED.format("id"))
    by_id = (f"--id={job.id}",) if job.id.startswith("-") else ("--id", job.id)
    which = ("--stalled",) if job.stalled else ("--state", job.state.value)
    commands: Commands = {}
    if job.stalled or job.state in PARKED:
        commands["requeue"] = ("requeue", *by_id, *which)
    elif job.stuck:
        commands["requeue"] = ("requeue", *by_id)
    return commands | {"discard": ("discard", *by_id, *which)}


def for_queue(name: str, is_paused: bool | None) -> Commands:
    command = "resume" if is_paused else "pause"
    if not _is_literal(name):
        return {command: _CANNOT_BE_TYPED.format("queue's name")}
    return {command: _with_argument(command, name)}


def for_run(run: str) -> Commands:
    if run_id_in(run) != run:  # it would be read as a path
        return {"undo": _CANNOT_BE_TYPED.format("run's id")}
    return {"undo": ("restore", run)}


def _with_argument(command: str, argument: str, options: Words = ()) -> Words:
    """Return a command with an argument, which `--` keeps from being read as an option."""
    if argument.startswith("-"):
        return (command, *options, "--", argument)
    return (command, argument, *options)


def _is_literal(text: str) -> bool:
    """Return whether text can be printed as it is, and a command would take it unchanged."""
    is_url = "://" in text
    return bool(text) and text.isprintable() and text == redact(text.strip()) and not is_url

"""Reads Headgate's workflows, on either store.

A workflow's coordinator is a job whose payload lists the members. They are stored as `pending`,
and only the coordinator releases them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jobctl.backends.store import Store
from jobctl.formats.payload import load_json
from jobctl.model import PARKED, Count, Job, Selection, State
from jobctl.systems.headgate.job_format import INTERNAL

_COORDINATOR = frozenset({INTERNAL})
_EVERY_STATE = frozenset(State)


class Member(NamedTuple):
    """One job of a workflow."""

    id: str
    waits_for: list[str]  # the ids of other members


def members_of(coordinator: Job) -> list[Member]:
    """Return the members that a coordinator's payload lists, leaving out what is damaged."""
    if coordinator.wire_name != INTERNAL or not isinstance(coordinator.body, bytes):
        return []
    payload = load_json(coordinator.body)
    listed = _as_list(payload.get("nodes")) if isinstance(payload, dict) else []
    nodes = [n for n in listed if isinstance(n, dict) and isinstance(n.get("job_id"), str)]
    id_of = {str(node.get("name")): node["job_id"] for node in nodes}
    return [
        Member(
            node["job_id"], [id_of[n] for n in map(str, _as_list(node.get("deps"))) if n in id_of]
        )
        for node in nodes
    ]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _of_parked_workflows(store: Store) -> dict[str, str]:
    """Return the id of its parked coordinator, by the id of each member that has one."""
    parked = store.jobs(Selection(names=_COORDINATOR, states=PARKED))
    return {m.id: job.id for job in parked if job.state in PARKED for m in members_of(job)}


def mark_stuck(store: Store, jobs: Iterable[Job]) -> Iterator[Job]:
    """Yield the jobs, with `stuck` set on each pending one whose coordinator is parked."""
    coordinators = None
    for job in jobs:
        if job.native_state == "pending" and job.state is State.BLOCKED:
            if coordinators is None:
                coordinators = _of_parked_workflows(store)
            if job.id in coordinators:
                job.stuck = f"Its workflow's coordinator, {coordinators[job.id]}, is parked."
        yield job


def count_stuck(store: Store, counts: Sequence[Count]) -> None:
    """Set `stuck` in counts that the server has made."""
    blocked = {(c.wire_name, c.version, c.queue): c for c in counts if c.state is State.BLOCKED}
    if blocked and (ids := frozenset(_of_parked_workflows(store))):
        for job in store.jobs(Selection(ids=ids, states=frozenset({State.BLOCKED}))):
            if count := blocked.get((job.wire_name, job.version, job.queue)):
                count.stuck += 1


def relatives(store: Store, job: Job) -> dict[str, Any]:
    """Return a job's `parents` and `children`, for `describe`.

    A member's parents are its coordinator and the members that it waits for.
    """
    if job.wire_name == INTERNAL:
        ids = {"children": [member.id for member in members_of(job)]}
    elif coordinator := _coordinator_of(store, job):
        members = members_of(coordinator)
        earlier = next(member.waits_for for member in members if member.id == job.id)
        later = [member.id for member in members if job.id in member.waits_for]
        ids = {"parents": [coordinator.id, *earlier], "children": later}
    else:
        return {}
    stored = _by_id(store, frozenset().union(*ids.values()))
    return {
        role: [_relative(job_id, stored.get(job_id)) for job_id in own] for role, own in ids.items()
    }


def _coordinator_of(store: Store, job: Job) -> Job | None:
    """Return the coordinator that lists a job, if its id points to one or the job is pending."""

    def listing(candidates: Iterable[Job]) -> Job | None:
        return next((c for c in candidates if any(m.id == job.id for m in members_of(c))), None)

    # By default a member's id is WORKFLOW:NAME, and both parts may hold colons.
    ids = frozenset(f"{job.id[:at]}:coordinator" for at, c in enumerate(job.id) if c == ":")
    found = listing(_by_id(store, ids).values())
    if not found and job.state is State.BLOCKED:
        return listing(store.jobs(Selection(names=_COORDINATOR)))
    return found


def _by_id(store: Store, ids: frozenset[str]) -> dict[str, Job]:
    if not ids:
        return {}
    return {job.id: job for job in store.jobs(Selection(ids=ids, states=_EVERY_STATE))}


def _relative(job_id: str, job: Job | None) -> dict[str, Any]:
    if job is None:
        return {"id": job_id, "wire_name": None, "state": "gone"}
    return {"id": job_id, "wire_name": job.wire_name, "state": job.state}

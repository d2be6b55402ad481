"""`jobctl workers`."""

from collections import Counter
from collections.abc import Sequence

from jobctl.backends.store import NoGuardRecords
from jobctl.cli import output
from jobctl.cli.printer import Printer
from jobctl.cli.queues import print_waiting, resume_step
from jobctl.common.formatting import pluralize
from jobctl.config.session import Session
from jobctl.model import Selection, State, Worker, WorkerState
from jobctl.operations.filters import select_counts
from jobctl.operations.json_documents import worker_document
from jobctl.operations.unserved_queues import due_queues, paused_queues, queue_coverage

_ROWS = 50
_QUEUES = 4


def workers(session: Session, printer: Printer) -> int:
    """Workers are known from the system's own records, from guards, and with --ask-workers from
    their answers. RELEASE is a short id of what a guarded worker can take, so two of them mean that
    a deploy is under way.

    \b
    Example: jobctl workers
    """
    store = session.store
    fleet = store.fleet()
    # Those that need attention come first.
    found = sorted(fleet.workers, key=lambda each: (each.state is WorkerState.LIVE, each.id))
    due = select_counts(store, Selection(states=frozenset({State.READY})), by_queue=True)
    paused = paused_queues(store)
    served = queue_coverage(fleet, due_queues(due), paused)
    unseen = [str(fleet.gap)] if fleet.gap else []
    if printer.wants_json:
        printer.json(
            {
                "workers": list(map(worker_document, found)),
                "unserved": served.shown,
                "paused": paused,
                "cannot_see": unseen,
            }
        )
        return 0
    printer.heading()
    output.say()
    states = Counter(each.state for each in found)
    tally = ", ".join(f"{states[state]:,} {state}" for state in WorkerState if states[state])
    if found:
        at_least = "At least " if unseen else ""
        output.say(f"{at_least}{pluralize(len(found), 'worker')}: {tally}.", "bold")
        _print_workers(found, has_guard=not isinstance(store.guard_records, NoGuardRecords))
    else:
        output.say("Cannot tell which workers there are." if unseen else "No workers.", "bold")
    if states[WorkerState.UNKNOWN]:
        output.say()
        output.say(
            "The store names each unknown worker, and has no heartbeat or connection to judge it "
            "by. It may have ended."
        )
    if served.unserved or paused:
        output.say()
        print_waiting(store.traits, paused, served)
    for text in unseen:
        output.say()
        output.note(text)
    if step := resume_step(store.traits, served):
        printer.next_step(*step)
    elif served.unserved:
        printer.next_step("list", "--state", State.READY, "--queue", served.unserved[0])
    elif states[WorkerState.SILENT]:
        printer.next_step("list", "--stalled")
    elif states[WorkerState.UNKNOWN]:
        printer.next_step("list", "--state", State.RUNNING)
    else:
        printer.next_step("status")
    return 0


def _print_workers(found: Sequence[Worker], *, has_guard: bool) -> None:
    shown = found[:_ROWS]
    columns: output.Columns = {
        "WORKER": [each.id for each in shown],
        "STATE": [each.state for each in shown],
        "QUEUES": [_queues(each.queues) for each in shown],
        "RELEASE": [
            each.release or {True: "guarded", False: "no guard", None: "?"}[each.guarded]
            for each in shown
        ],
        "SEEN": [each.seen_at for each in shown],
        "STARTED": [each.started_at for each in shown],
        "HOST": [each.host for each in shown],
        "PID": [each.pid and str(each.pid) for each in shown],
    }
    if not has_guard:
        del columns["RELEASE"]
    output.say()
    columns = output.narrowed(output.without_empty(columns), ("STARTED", "PID", "HOST"))
    output.print_table(*output.as_rows(columns))
    if len(found) > _ROWS:
        output.say(f"... and {len(found) - _ROWS:,} more. --json has them all.")


def _queues(queues: Sequence[str] | None) -> str:
    if queues is None:
        return "?"
    more = f" and {len(queues) - _QUEUES:,} more" if len(queues) > _QUEUES else ""
    return ", ".join(queues[:_QUEUES]) + more

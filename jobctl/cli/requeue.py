"""`jobctl requeue`."""

from typing import Annotated

from jobctl.cli import output
from jobctl.cli.changes import Procedure
from jobctl.cli.options import DryRun, Limit, Text, Texts, Yes, flag
from jobctl.cli.session import Session
from jobctl.errors import UsageError
from jobctl.model import Selection, Verdict
from jobctl.operations.gate import TRIES_A_DAY, Gate, plan_requeue
from jobctl.operations.plan import parked_selection
from jobctl.operations.requeue import Pace
from jobctl.operations.requeue import requeue as move_jobs
from jobctl.values import choices, duration, per_second


def requeue(
    session: Session,
    selection: Selection,
    dry_run: DryRun = False,
    yes: Yes = False,
    allow: Annotated[
        Texts, flag("--allow", "VERDICT", "Also move lossy or unchecked jobs.")
    ] = None,
    force: Annotated[bool, flag("--force", None, "Move jobs whatever their verdict.")] = False,
    limit: Limit = None,
    rate: Annotated[Text, flag("--rate", "RATE", "No faster than this: 50/s, 600/m.")] = None,
    canary: Annotated[
        int | None, flag("--canary", "N", "Move N first, and go on only if they succeed.", min=1)
    ] = None,
    canary_wait: Annotated[
        Text, flag("--canary-wait", "SPAN", "How long workers may take over those (5m).")
    ] = None,
    reset_attempts: Annotated[
        bool, flag("--reset-attempts", None, "Give each job a fresh retry budget.")
    ] = False,
    tries: Annotated[
        int | None, flag("--tries", "N", "Requeue one job at most N times a day (3).", min=1)
    ] = None,
) -> int:
    """Takes quarantined jobs, unless --state or --id names others, and moves those that the
    registry says will now decode. It shows the plan and asks first. Exits 1 if a job was skipped
    or came back.

    \b
    Example: jobctl requeue send-email --registry app.jobs:registry --dry-run
    """
    taken = parked_selection(selection, states_named=session.states_named)
    allowed = choices(allow, (Verdict.LOSSY, Verdict.UNCHECKED), "--allow")
    pace = Pace(
        per_second=None if rate is None else per_second(rate, "--rate"),
        canary=canary or 0,
        canary_wait=duration(canary_wait or "5m", "--canary-wait"),
        reset_attempts=reset_attempts,
    )
    judge = None if force else session.required_judge("Or add --force to requeue unchecked.")
    procedure = Procedure(session, "requeue", dry_run, yes, selection)
    journal = procedure.begin()
    traits = session.store.traits
    if reset_attempts and not traits.can_reset_attempts:
        raise UsageError(
            f"{traits.system} does not allow --reset-attempts. "
            f"Without it, each job gets {traits.runs_after_requeue}."
        )
    gate = Gate(judge, allowed, tries or TRIES_A_DAY, limit)
    with output.progress("Planning") as progress:
        plan = plan_requeue(session.store, taken, gate, journal, progress)
    if plan.size:
        runs = "a fresh retry budget" if reset_attempts else traits.runs_after_requeue
        plan.notes += [f"Each job gets {runs}."]
        plan.notes += judge.caveats if judge else ["Payloads and handlers were not checked."]
        plan.notes += filter(None, [traits.refuses_writes])
    outcome = procedure.carry_out(plan, journal, lambda change: move_jobs(change, plan, pace))
    return procedure.finish(plan, outcome, {"bounced": outcome.bounced, "waiting": outcome.waiting})

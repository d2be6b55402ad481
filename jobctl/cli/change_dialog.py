"""What the commands that change the store share: the plan, the question and the report."""

import sys
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import zip_longest

from jobctl.cli import output
from jobctl.cli.command_builder import report_failure
from jobctl.cli.consent import confirm, require_terminal
from jobctl.cli.listing import print_groups
from jobctl.cli.printer import Printer
from jobctl.common.formatting import format_duration, pluralize
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.model import PARKED, Selection, SkipReason
from jobctl.operations import next_steps
from jobctl.operations.causes import error_type
from jobctl.operations.change import Change, Outcome, make_change
from jobctl.operations.journal import DONE, LONGEST_NOTE
from jobctl.operations.listing import CauseGroup
from jobctl.operations.plan import Plan, jobs_and_schedules

_KINDS = 20


def run_change(
    session: Session,
    printer: Printer,
    change: Change,
    selection: Selection,
    *,
    dry_run: bool,
    yes: bool,
) -> int:
    """Run a change as a command, print its outcome, and return the exit code.

    `selection` is as it was typed, for the suggested commands.
    """
    store, asks = session.store, not (dry_run or yes)
    # Only a restore's plan shows whether it has to ask.
    if asks and change.action != "restore":
        require_terminal()
    terminal = Terminal(printer, change.action, dry_run, asks, selection)
    outcome = make_change(
        change, store, session.settings.journal, terminal, dry_run=dry_run, note=note_of(printer)
    )
    if change.edit.name and outcome.changed and not (dry_run or outcome.error):
        terminal.selection = replace(selection, names=frozenset([change.edit.name]))
    terminal.report(outcome)
    if outcome.error:
        report_failure(outcome.error)
    return outcome.exit_code


def note_of(printer: Printer) -> str | None:
    """Return the command's --note on one line, and without any secret that jobctl knows."""
    note = redact(" ".join((printer.flags.get("note") or "").split()))
    if len(note) > LONGEST_NOTE:
        raise UsageError(f"--note takes up to {LONGEST_NOTE} characters. Link to the details.")
    return note or None


@dataclass
class Terminal:
    """Shows a change's plan, asks for consent, and reports the outcome."""

    printer: Printer
    action: str
    dry_run: bool
    asks: bool
    selection: Selection

    progress = staticmethod(output.progress)

    def tell(self, text: str) -> None:
        output.note(text)

    def agrees_to(self, plan: Plan) -> bool:
        """Print the plan, ask if that is needed, and return whether to go on."""
        asks = self.asks and plan.needs_consent and bool(plan.size)
        is_watched = self.dry_run and sys.stdout.isatty() and self.action != "restore"
        print_plan = partial(self._print_plan, plan, is_read_now=asks or is_watched)
        question = f"{self.action.capitalize()} {plan.summary}?"
        return confirm(self.printer, print_plan, question, asks=asks)

    def report(self, outcome: Outcome) -> None:
        """Print the outcome, as text or as JSON."""
        plan = outcome.plan
        if not self.printer.wants_json:
            return self._print_outcome(outcome)
        archive = str(plan.archive) if plan.archive and plan.archive.exists() else None
        verdicts = [{"before": a, "after": b, "count": n} for (a, b), n in plan.verdicts.items()]
        own: dict[str, dict[str, object]] = {
            "requeue": {"bounced": outcome.bounced, "waiting": outcome.waiting},
            "discard": {"archive": archive, "schedules": outcome.schedules},
            "edit": {"archive": archive, "changes": plan.changes, "verdicts": verdicts},
            "restore": {
                "changes": plan.changes,
                "verdicts": verdicts,
                "schedules": outcome.schedules,
            },
        }
        self.printer.json(
            {
                "dry_run": self.dry_run,
                "run": outcome.run,
                "shared": outcome.is_shared,
                "selected": outcome.selected,
                DONE[self.action]: outcome.changed,
                "skipped": outcome.skipped,
                **own.get(self.action, {}),
                "stopped": outcome.stopped,
                "groups": _for_a_log(plan),
                "skips": plan.skips,
                "notes": [*plan.notes, *_silence_note(plan), *_refusal_notes(outcome)],
            }
        )
        for text in filter(None, (outcome.stopped, *self._other_state_hints(plan))):
            output.note(text)
        return None

    def _print_plan(self, plan: Plan, *, is_read_now: bool) -> None:
        """Print the plan. Unless a person is there to read it, errors are cut to their type."""
        self.printer.heading()
        output.say()
        output.say(f"Plan: {self.action} {plan.summary}.", "bold")
        print_groups(plan.taken.groups if is_read_now else _for_a_log(plan), with_state=True)
        if plan.in_flight:
            output.say()
        no_cause = " " * 10 if plan.taken.groups else ""
        for (name, state), count in plan.in_flight.most_common(_KINDS):
            output.say(f"{no_cause}{pluralize(count)}  {output.name_of(name)}  {state}", wrap=False)
        if len(plan.in_flight) > _KINDS:
            output.say(f"... and {len(plan.in_flight) - _KINDS:,} more names and states.")
        if plan.size and plan.changes:
            output.say()
            for text in plan.changes:
                output.say(f"Change    {text}", indent=10)
            for (before, after), count in plan.verdicts.most_common():
                output.say(
                    f"Verdict   {before} now, {after} afterwards: {pluralize(count)}", indent=10
                )
        if plan.skipped:
            _print_skips(plan)
        saved = plan.archive and plan.size and not self.dry_run
        where = [f"The jobs are saved first, in {plan.archive}"] if saved else []
        if notes := [*plan.notes, *_silence_note(plan), *where, *self._other_state_hints(plan)]:
            output.say()
            for text in notes:
                output.say(f"- {text}")

    def _other_state_hints(self, plan: Plan) -> list[str]:
        """Return a hint for the parked jobs that another --state would take."""
        return [
            f"{output.name_of(name)} has {pluralize(count, f'{state} job')}: add --state {state}."
            for (name, state), count in plan.in_other_states.items()
        ]

    def _print_outcome(self, outcome: Outcome) -> None:
        done, changed = DONE[self.action], jobs_and_schedules(outcome.changed, outcome.schedules)
        output.say()
        if self.dry_run:
            output.say(f"Dry run: {changed} would be {done}.", "bold")
        else:
            skips = ", ".join(f"{count:,} {why}" for why, count in outcome.skipped.items())
            left = f" Skipped: {skips}." if skips else ""
            output.say(f"{done.capitalize()} {changed}.{left}", "bold")
            _print_late_skips(outcome)
        if outcome.bounced:
            output.say(f"{pluralize(outcome.bounced)} came back, parked again.", "red")
        if outcome.waiting:
            output.say(f"Workers have yet to finish {pluralize(outcome.waiting)}.")
        if outcome.stopped:
            output.say(f"Stopped early. {outcome.stopped}", "red")
        self._print_next_step(outcome)

    def _print_next_step(self, outcome: Outcome) -> None:
        """Print how to undo the change, and the command to run next."""
        printer, plan = self.printer, outcome.plan
        if plan.archive and outcome.changed and not self.dry_run:
            undone = outcome.run if outcome.is_archive_shared else plan.archive
            printer.next_step("restore", undone, label="To undo")
        has_values = bool(printer.flags.get("set_arg"))  # which do not belong in a log
        is_unfinished = (self.dry_run and plan.size) or outcome.error
        if is_unfinished:
            self._suggest_same_command(outcome, has_values=has_values)
        elif self.action == "edit" and outcome.changed and (states := _parked_states(plan)):
            self._suggest_requeue(states)
        elif (words := self._flags_that_take_more(plan)) and not has_values:
            replaced = ["yes", "dry_run", "states"] if "--state" in words else ["yes", "dry_run"]
            if outcome.changed:
                replaced.append("archive")
            printer.again(*words, "--dry-run", without=replaced, selection=self.selection)
        elif plan.skips and plan.skips[0].wire_name and self.action != "restore":
            printer.next_step("show", plan.skips[0].sample_ids[0])
        else:
            printer.next_step("status", *sorted(self.selection.names))

    def _suggest_same_command(self, outcome: Outcome, *, has_values: bool) -> None:
        """Print the command that follows a dry run, or that finishes a run which failed."""
        if has_values:
            text = "Run it again without --dry-run." if self.dry_run else "Run it again."
            output.say(text, "bold")
            return
        # An archive is never written twice.
        spent = ("dry_run", "archive") if outcome.error else ("dry_run",)
        self.printer.again(without=spent, selection=self.selection)

    def _suggest_requeue(self, states: str) -> None:
        """Say that edited jobs stay parked, and print the requeue that takes them."""
        output.say()
        output.say("An edit leaves a parked job parked, so it runs only after a requeue.")
        flags, selection = self.printer.flags, self.selection
        # What selected the jobs may be what the edit has changed.
        queues = [flags["set_queue"].strip()] if flags["set_queue"] else sorted(selection.queues)
        filters = {"--queue": queues, "--id": sorted(selection.ids), "--cause": selection.causes}
        filters |= {f"--{key}": [flags[key]] for key in ("error", "since", "until") if flags[key]}
        if not any(flags[key] for key in ("set_arg", "rename_arg", "drop_arg", "upcast")):
            filters |= {"--where": flags["where"] or (), "--version": flags["versions"] or ()}
        words = [word for key, values in filters.items() for each in values for word in (key, each)]
        self.printer.next_step(
            "requeue", *sorted(selection.names), "--state", states, *words, "--dry-run"
        )

    def _flags_that_take_more(self, plan: Plan) -> tuple[str, ...]:
        """Return the flags with which this command would take jobs that it has left."""
        if plan.retry_with:
            return plan.retry_with
        if plan.in_other_states and not plan.size:
            _, state = plan.in_other_states.most_common(1)[0][0]
            return "--state", state
        why = plan.skips[0].why if plan.skips else None
        if why in (SkipReason.LOSSY, SkipReason.UNCHECKED) and "allow" in self.printer.flags:
            return "--allow", str(why)
        return ()


def _parked_states(plan: Plan) -> str:
    """Return the parked states of the plan's jobs, as --state takes them."""
    states = {job.state for jobs in plan.batches for job in jobs}
    return ",".join(sorted(states & PARKED))


def _refusal_notes(outcome: Outcome) -> list[str]:
    return [
        f"Job {job_id} was refused: {str(skip.detail).rstrip('.')}. {skip.next_step or ''}".strip()
        for skip, job_id in outcome.refusals.items()
    ]


def _print_late_skips(outcome: Outcome) -> None:
    """Print why the write skipped jobs that the plan had taken, and what to do about them."""
    for text in _refusal_notes(outcome):
        output.say(text)
    for why in outcome.skipped - outcome.plan.skipped:
        is_explained = any(skip.reason == why for skip in outcome.refusals)
        if (step := next_steps.for_skip(why)) and not (is_explained or outcome.error):
            output.say(f"{why:17} {step}", indent=18)


def _print_skips(plan: Plan) -> None:
    output.say()
    output.say(f"Leave {pluralize(plan.skipped.total())}:", "bold")
    skips = plan.skips
    for each, following in zip_longest(skips, skips[1:]):
        more = ", ..." if each.count > 1 else ""
        subject = f"{each.wire_name}, " if each.wire_name else ""
        text = f"{each.why:17} {subject}{pluralize(each.count)} ({each.sample_ids[0]}{more})"
        output.say(text, indent=18)
        if each.detail:
            output.say(f"{'':18}{each.detail}", "dim", indent=18)
        if each.next_step and not (following and following.next_step == each.next_step):
            output.say(f"{'':18}{each.next_step}", indent=18)


def _silence_note(plan: Plan) -> list[str]:
    """Return a note on how long the stalled jobs' workers have been silent, if there are any."""
    if not (times := sorted(filter(None, plan.silences))):
        return []
    newest, oldest = (format_duration(datetime.now(UTC) - at) for at in (times[-1], times[0]))
    span = newest if newest == oldest else f"{newest} to {oldest}"
    return [f"The workers of these jobs have been silent for {span}, and may only be paused."]


def _for_a_log(plan: Plan) -> list[CauseGroup]:
    """Return the plan's causes with only each error's type, for output that may be mailed."""
    return [
        replace(group, error=error_type(group.error)) if group.cause else group
        for group in plan.taken.groups
    ]

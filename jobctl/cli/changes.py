"""What the commands that change the store share: the plan, the question and the report."""

import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, field

import typer

from jobctl.cli import output
from jobctl.cli.command import report_failure
from jobctl.cli.listing import print_groups
from jobctl.cli.session import Session
from jobctl.errors import UsageError
from jobctl.model import Selection
from jobctl.operations.change import Change, Outcome, require_writable
from jobctl.operations.journal import DONE, Journal
from jobctl.operations.plan import Plan
from jobctl.values import counted


@dataclass
class Procedure:
    """One change, from the first check to the exit code."""

    session: Session
    action: str
    dry_run: bool
    yes: bool
    selection: Selection = field(default_factory=Selection)
    undo: tuple[object, ...] = ()  # the command that takes the change back

    def begin(self) -> Journal:
        """Refuse, before any work, a run that could not be carried out."""
        session = self.session
        store = session.store
        if not self.dry_run:
            if not self.yes and not (sys.stdin and sys.stdin.isatty()):
                raise UsageError(
                    "There is no terminal to ask on. See the plan with --dry-run, then add --yes."
                )
            require_writable(store)
        return Journal(session.settings.journal, session.source, self.action)

    def carry_out(self, plan: Plan, journal: Journal, act: Callable[[Change], None]) -> Outcome:
        outcome = Outcome(plan.size + plan.skipped.total(), skipped=plan.skipped.copy())
        asks = bool(plan.size) and not (self.dry_run or self.yes)
        if asks or not self.session.wants_json:
            with redirect_stdout(sys.stderr) if self.session.wants_json else nullcontext():
                self._print_plan(plan)
        if self.dry_run:
            outcome.changed = plan.size
        elif asks and not self._confirmed(plan):
            outcome.skipped["declined"] = plan.size
        elif plan.size:
            self._act(journal, outcome, plan.size, act)
        return outcome

    def finish(self, plan: Plan, outcome: Outcome, more: Mapping[str, object]) -> int:
        """Report the outcome, and return the exit code."""
        session = self.session
        if session.wants_json:
            session.print_json(
                {
                    "dry_run": self.dry_run,
                    "selected": outcome.selected,
                    DONE[self.action]: outcome.changed,
                    "skipped": outcome.skipped,
                    **more,
                    "stopped": outcome.stopped,
                    "groups": plan.taken.groups,
                    "skips": plan.skips,
                    "notes": plan.notes,
                }
            )
            for text in filter(None, (outcome.stopped, *self._elsewhere(plan))):
                output.note(text)
        else:
            self._print_outcome(plan, outcome)
        if outcome.error:
            return report_failure(outcome.error)
        named = self.selection.names or self.selection.causes
        named_in_vain = plan.mistyped or (plan.elsewhere and named)
        return int(bool(outcome.skipped or outcome.bounced or outcome.stopped or named_in_vain))

    def _confirmed(self, plan: Plan) -> bool:
        sys.stdout.flush()
        return typer.confirm(f"\n{self.action.capitalize()} {counted(plan.size)}?", err=True)

    def _act(
        self, journal: Journal, outcome: Outcome, size: int, act: Callable[[Change], None]
    ) -> None:
        interrupt = threading.Event()
        sys.stdout.flush()
        before = {
            number: signal.signal(number, lambda *_: interrupt.set())
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            with output.progress(self.action.capitalize(), size) as progress:
                act(Change(self.session.store, journal, outcome, interrupt, progress, output.note))
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _print_plan(self, plan: Plan) -> None:
        self.session.print_heading()
        output.say()
        output.say(f"Plan: {self.action} {counted(plan.size)}.", "bold")
        print_groups(plan.taken.groups, with_state=True)
        if plan.skipped:
            output.say()
            output.say(f"Leave {counted(plan.skipped.total())}:", "bold")
            for each in plan.skips:
                more = ", ..." * (each.count > 1)
                subject = f"{each.wire_name}, " if each.wire_name else ""
                text = f"{each.why:17} {subject}{counted(each.count)} ({each.sample_ids[0]}{more})"
                output.say(text, indent=18)
                if each.detail:
                    output.say(f"{'':18}{each.detail}", "dim")
        if notes := [*plan.notes, *self._elsewhere(plan)]:
            output.say()
            for text in notes:
                output.say(f"- {text}")

    def _elsewhere(self, plan: Plan) -> list[str]:
        return [
            f"{output.name_of(name)} has {counted(count, f'{state} job')}: add --state {state}."
            for (name, state), count in plan.elsewhere.items()
        ]

    def _print_outcome(self, plan: Plan, outcome: Outcome) -> None:
        session, done = self.session, DONE[self.action]
        output.say()
        if self.dry_run:
            output.say(f"Dry run: {counted(outcome.changed)} would be {done}.", "bold")
        else:
            skips = ", ".join(f"{count:,} {why}" for why, count in outcome.skipped.items())
            left = f" Skipped: {skips}." if skips else ""
            output.say(f"{done.capitalize()} {counted(outcome.changed)}.{left}", "bold")
        if outcome.bounced:
            output.say(f"{counted(outcome.bounced)} came back, parked again.", "red")
        if outcome.waiting:
            output.say(f"Workers have yet to finish {counted(outcome.waiting)}.")
        if outcome.stopped:
            output.say(f"Stopped early. {outcome.stopped}", "red")
        if self.undo and outcome.changed and not self.dry_run:
            session.print_next(*self.undo, label="To undo")
        if (self.dry_run and plan.size) or outcome.error:
            # An archive is never written twice.
            spent = ("dry_run", "archive") if outcome.error else ("dry_run",)
            session.print_again(without=spent, selection=self.selection)
        elif plan.elsewhere and not plan.size:
            _, state = plan.elsewhere.most_common(1)[0][0]
            words, without = ("--state", state, "--dry-run"), ("states", "yes", "dry_run")
            session.print_again(*words, without=without, selection=self.selection)
        elif plan.skips and plan.skips[0].wire_name and self.action != "restore":
            session.print_next("show", plan.skips[0].sample_ids[0])
        else:
            session.print_next("status", *sorted(self.selection.names))

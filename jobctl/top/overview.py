"""Reads the first page: `check`'s status, and a row for each wire name and version."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from jobctl.backends.gaps import Answer
from jobctl.cli import output
from jobctl.cli.check_report import all_clear
from jobctl.common.formatting import format_duration
from jobctl.config.session import Session
from jobctl.model import IN_FLIGHT, PARKED, UNFINISHED, Count, Selection, State, Verdict
from jobctl.operations.check import Health, check, read_policy
from jobctl.operations.check_metrics import Measurements
from jobctl.operations.decode import VerdictGroup
from jobctl.operations.filters import gaps_in
from jobctl.operations.trends import Trends, backlog, describe_backlog
from jobctl.top import row_commands
from jobctl.top.cells import LEVEL_STYLES, cell, verdicts_cell
from jobctl.top.pages import Cell, Column, Page, Request, Row, Topic

Key = tuple[str | None, int | None]

_COLUMNS = (
    Column("WIRE NAME", shortest=18, keeps_end=True),
    Column(""),
    Column("WITH THIS CODE", shortest=14),
    Column("PARKED", is_number=True),
    Column("IN FLIGHT", is_number=True),
    Column("READY", is_number=True, spare=1),
    Column("RUNNING", is_number=True, spare=2),
    Column("TREND", shortest=8, keeps_end=True),
    Column("EMPTY IN"),
)


class Overview:
    """Reads the page of names, and keeps each row's trend from one read to the next."""

    def __init__(self) -> None:
        self._totals: Trends[Key] = Trends()
        self._backlogs: Trends[Key] = Trends()

    def read(self, session: Session) -> Page:
        store, checker = session.store, session.checker_or_workers()
        policy = read_policy(session.settings.tables["check"], {})
        health = check(store, checker, Selection(), policy)
        assert health.measures
        notes = [str(gap) for gap in gaps_in(store, Answer.STATUS)]
        if checker:
            notes += checker.caveats
        else:
            notes.append(session.project.skipped or "No registry is set: payloads are not checked.")
        source = store.source
        place = f" ({source['namespace']})" if source["namespace"] else ""
        return Page(
            _COLUMNS,
            self._rows(health.measures, health),
            lines=_report(health, notes),
            empty="The store shows no unfinished job.",
            notes=notes,
            store=f"{source['system']}{place} at {source['url']}",
            level=health.level.name,
            summary=[each.text for each in health.problems] or [all_clear(health)],
        )

    def _rows(self, measures: Measurements, health: Health) -> list[Row]:
        """Return a row for each name and version, with those that need attention first."""
        counts: dict[Key, list[Count]] = defaultdict(list)
        by_name: dict[str | None, list[Count]] = defaultdict(list)
        for each in measures.counts:
            counts[each.wire_name, each.version].append(each)
            for name in {each.wire_name, each.via or each.wire_name}:
                by_name[name].append(each)
        findings: dict[Key, list[VerdictGroup]] = defaultdict(list)
        for finding in measures.findings:
            if not finding.schedule:
                findings[finding.wire_name, finding.version].append(finding)
        self._totals.add({key: _total(own, UNFINISHED) for key, own in counts.items()})
        self._backlogs.add({key: backlog(own) for key, own in counts.items()})
        troubled = {name for problem in health.problems for name in problem.wire_names}

        def urgency(key: Key) -> tuple[bool, ...]:
            is_failing = any(each.verdict is not Verdict.UNCHECKED for each in findings[key])
            states = {each.state for each in counts[key]}
            return (
                State.QUARANTINED in states,
                is_failing,
                key[0] in troubled,
                bool(states & PARKED),
            )

        rows = []
        for key in sorted(counts, key=urgency, reverse=True):
            namesakes = [each for each in by_name[key[0]] if (each.wire_name, each.version) != key]
            rows.append(self._row(key, counts[key], namesakes, findings[key], measures))
        return rows

    def _row(
        self,
        key: Key,
        own: Sequence[Count],
        namesakes: Sequence[Count],
        findings: Sequence[VerdictGroup],
        measures: Measurements,
    ) -> Row:
        name, version = key
        verdicts: Counter[Verdict] = Counter()
        for finding in findings:
            verdicts[finding.verdict] += finding.count
        if measures.verdicts is not None:
            verdicts[Verdict.OK] = _total(own, UNFINISHED) - verdicts.total()
        left = self._backlogs.of(key).time_until_empty
        groups = (PARKED, IN_FLIGHT, {State.READY}, {State.RUNNING})
        cells = [
            cell(output.name_of(name)),
            cell(output.version_of(version)),
            verdicts_cell(+verdicts),
            *(_count_cell(own, states, measures.partial) for states in groups),
            cell(self._totals.of(key).sparkline),
            cell(left and format_duration(left)),
        ]
        states = [f"{each.count:,} {each.state}" for each in own]
        if stalled := sum(each.stalled for each in own):
            states.append(f"{stalled:,} of them stalled")
        title = f"{output.name_of(name)} {output.version_of(version)}"
        sentences = [
            f"{title}: {', '.join(states)}.",
            *(f"{each.count:,} {each.verdict}: {each.detail}." for each in findings[:3]),
            describe_backlog(self._backlogs.of(key)) or "",
        ]
        jobs = Request(
            Topic.JOBS,
            title,
            Selection(names=frozenset([name] if name else [])),
            exactly=(("wire_name", name), ("version", version)),
        )
        return Row(key, cells, " ".join(sentences), jobs, row_commands.for_name(own, namesakes))


def _total(counts: Sequence[Count], states: Collection[State]) -> int:
    return sum(each.count for each in counts if each.state in states)


def _count_cell(counts: Sequence[Count], states: Collection[State], hidden: set[str]) -> Cell:
    """Return the count of these states. Where the store hides some, it is `12+` or `?`."""
    number = _total(counts, states)
    style = "red" if number and states == PARKED else ""
    if hidden.isdisjoint(states):
        return Cell(f"{number:,}", style)
    return Cell(f"{number:,}+" if number else "?", style)


def _report(health: Health, notes: Sequence[str]) -> list[Cell]:
    """Return each of `check`'s problems, and then what jobctl cannot see."""
    lines = [
        Cell(f"{each.level.name}: {each.text}", LEVEL_STYLES[each.level.name])
        for each in health.problems
    ]
    return [*(lines or [Cell(f"OK: {all_clear(health)}")]), Cell(""), *map(Cell, notes)]

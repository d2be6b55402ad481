"""`--all-profiles`: runs `status` or `check` on each profile, and joins the answers."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote

from jobctl.cli import check, check_report, output
from jobctl.cli.printer import Printer
from jobctl.cli.profile_processes import ProfileResult, run_on_profiles
from jobctl.common.formatting import pluralize
from jobctl.config.profiles import OF_ONE_PROFILE, ignored_variables
from jobctl.config.settings import find_settings_file
from jobctl.errors import UsageError
from jobctl.model import Selection
from jobctl.operations.check import WORST_FIRST, Health, Policy, read_policy, worst_first
from jobctl.operations.check_metrics import Level

Results = Mapping[str, ProfileResult[Any]]


def run(printer: Printer, command: Callable[[Printer], int], filters: Selection) -> int:
    """Run a command on each profile, and return the worst exit code."""
    names = _profiles_to_read(printer.flags)
    if printer.command == "check":
        return _check(printer, names, filters)
    return _status(printer, names, command)


def _profiles_to_read(flags: Mapping[str, Any]) -> list[str]:
    """Return the profiles' names. Raises UsageError for a flag that suits only one profile."""
    for key in (*OF_ONE_PROFILE, "watch"):
        # --registry "" asks for no code, which suits them all.
        if flags.get(key) and not (key == "registry" and not any(flags[key])):
            option = f"--{key.replace('_', '-')}"
            raise UsageError(f"{option} is for one profile. Give it or --all-profiles, not both.")
    file = find_settings_file(flags)
    if not file.profiles:
        found = f"{file.path} has none" if file.path else "no jobctl.toml is here"
        raise UsageError(f"--all-profiles reads each [profiles.NAME] table, and {found}.")
    return list(file.profiles)


def _status(printer: Printer, names: list[str], command: Callable[[Printer], int]) -> int:
    """Print each profile's status or error. The highest code is the worst."""
    results = run_on_profiles(printer, names, command)
    if printer.wants_json:
        printer.json({"profiles": {name: _status_document(each) for name, each in results.items()}})
    for at, (name, result) in enumerate(results.items()):
        if not printer.wants_json:
            if at:
                output.say()
            _print_title(name)
            print(result.text, end="")
            for line in str(result.error or "").splitlines():
                output.say(line, "red")
        _print_notes(name, result)
    _print_warnings(results)
    if failed := [name for name, result in results.items() if result.error]:
        output.note(f"jobctl: {pluralize(len(failed), 'profile')} not read: {', '.join(failed)}.")
    return max(
        each.error.exit_code if each.error else each.answer or 0 for each in results.values()
    )


def _status_document(result: ProfileResult[int]) -> dict[str, Any]:
    if result.error or not result.document:
        return _envelope(result) | {"error": str(result.error)}
    return result.document


def _envelope(result: ProfileResult[Any]) -> dict[str, Any]:
    return {"store": result.store, "as_of": datetime.now(UTC)}


def _check_one(filters: Selection, printer: Printer) -> tuple[Health, Policy]:
    """Check one profile, in its own process, and print what goes under its name."""
    session = printer.session
    policy = check.policy_of(session.settings.tables["check"], printer.flags)
    health = check.measure(session, filters, policy)
    if printer.wants_json:
        return health, policy
    if sys.stdout.isatty():
        check_report.print_for_person(printer, health, filters)
    else:
        check_report.print_details(printer, health, filters)
    return health, policy


def _check(printer: Printer, names: list[str], filters: Selection) -> int:
    """Report all the profiles as one check, whose problems are those of each."""
    check.policy_of({}, printer.flags)  # a wrong limit is one error, not one for each profile
    results = run_on_profiles(printer, names, partial(_check_one, filters), check.time_allowed)
    healths = {name: _outcome(result)[0] for name, result in results.items()}
    problems = (
        replace(problem, text=f"{name}: {problem.text}")
        for name, health in healths.items()
        for problem in health.problems
    )
    overall = Health(worst_first(problems))
    unwritten = check.write_metrics(printer, healths)
    overall.problems += unwritten
    if overall.level is Level.OK and printer.flags.get("quiet"):
        return overall.level
    # The exit code is the answer, even where nothing can be printed.
    with suppress(OSError):
        if printer.wants_json:
            _print_check_json(printer, overall, results)
        elif sys.stdout.isatty():
            _print_check_for_person(overall, results)
        else:
            _print_check_for_plugin(overall, results)
        for problem in unwritten:
            output.note(problem.text)
        # These come last, so that the status line is first where both streams are joined.
        for name, result in results.items():
            _print_notes(name, result)
        _print_warnings(results)
        sys.stdout.flush()
    return overall.level


def _outcome(result: ProfileResult[tuple[Health, Policy]]) -> tuple[Health, Policy]:
    if result.answer:
        return result.answer
    assert result.error
    return check.failed(result.error), read_policy({}, {})


def _print_check_json(printer: Printer, overall: Health, results: Results) -> None:
    documents = {
        name: _envelope(result) | check_report.document(_outcome(result)[0])
        for name, result in results.items()
    }
    joined = check_report.document(overall)
    printer.json({key: joined[key] for key in ("status", "problems")} | {"profiles": documents})


def _print_check_for_person(overall: Health, results: Results) -> None:
    """Print each profile's report, and end with the answer, which would otherwise scroll away."""
    for name, result in results.items():
        _print_title(name)
        if result.error:
            check_report.print_failure(_outcome(result)[0])
        else:
            print(result.text, end="")
        output.say()
    style = check_report.STYLES[overall.level]
    output.say(f"{overall.level.name}: {_tally(results)}.", f"bold {style}")


def _print_check_for_plugin(overall: Health, results: Results) -> None:
    """Print one status line with every profile's performance data, and then each profile."""
    summary = _tally(results)
    if overall.problems:
        summary += f". {check_report.summary(overall)}"
    performance = [
        entry
        for name, result in results.items()
        for entry in check_report.performance_data(*_outcome(result), f"{quote(name, safe='')}.")
    ]
    print(check_report.status_line(overall.level, summary, performance))
    for name, result in results.items():
        health = _outcome(result)[0]
        title = f"[{name}] {health.level.name} - {check_report.summary(health)}"
        for line in filter(None, [title, *result.text.splitlines()]):
            print(check_report.one_line(line))


def _tally(results: Results) -> str:
    """Return how many profiles have each status, such as "3 profiles (1 CRITICAL, 2 OK)"."""
    levels = [_outcome(result)[0].level for result in results.values()]
    counts = (f"{levels.count(level)} {level.name}" for level in WORST_FIRST if level in levels)
    return f"{pluralize(len(results), 'profile')} ({', '.join(counts)})"


def _print_title(name: str) -> None:
    output.say(f"[{name}]", "bold cyan")


def _print_notes(name: str, result: ProfileResult[Any]) -> None:
    """Pass on what a profile's process wrote on standard error."""
    sys.stdout.flush()
    for line in filter(None, result.notes.splitlines()):
        output.say(f"[{name}] {line}", "yellow", wrap=False, stderr=True)


def _print_warnings(results: Results) -> None:
    """Say which variables were not used, and which profiles turned out to read one store."""
    if ignored := ignored_variables():
        output.note(f"--all-profiles does not use {', '.join(ignored)}.")
    readers = defaultdict(list)
    for name, result in results.items():
        if result.store:
            readers[tuple(result.store.values())].append(name)
    for names in readers.values():
        if len(names) > 1:
            output.note(
                f"The profiles {', '.join(names)} read the same store. If they should not, give "
                "each its own url."
            )

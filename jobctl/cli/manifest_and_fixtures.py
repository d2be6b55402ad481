"""The commands `jobctl manifest` and `jobctl fixtures`."""

import shlex
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from jobctl.cli import output
from jobctl.cli.drain import Ignore, QuietFor, drain_terms
from jobctl.cli.options import Texts, flag
from jobctl.cli.printer import Printer
from jobctl.cli.renames import print_rename_table
from jobctl.common.formatting import pluralize
from jobctl.common.program import program
from jobctl.compat.fixture_capture import FAILING
from jobctl.compat.fixtures import DEFAULT_FOLDER, check_fixtures
from jobctl.compat.manifest import DEFAULT_FILE
from jobctl.compat.manifest_diff import ManifestChange, ManifestDiff, review
from jobctl.config.session import Session
from jobctl.errors import JobctlError, UsageError
from jobctl.formats.text_files import replace_text
from jobctl.operations.drain_model import Drain
from jobctl.operations.manifest_and_fixture_reads import capture, names_in_store, undrained
from jobctl.operations.verdicts import NEEDS_A_REGISTRY
from jobctl.registry.checker import Checker
from jobctl.registry.module_handlers import DjangoHandlers

File = Annotated[Path | None, Argument(metavar="[FILE]", help=f"The manifest ({DEFAULT_FILE}).")]
Folder = Annotated[Path | None, Argument(metavar="[DIR]", help=f"The fixtures ({DEFAULT_FOLDER}).")]
_MOST_ACCEPT_FLAGS = 3


def manifest_check(session: Session, printer: Printer, file: File = None) -> int:
    """Needs no store, and never writes. Exits 1 if the code breaks payloads that the manifest
    records, or if the manifest is outdated.

    \b
    Example: jobctl manifest check --registry app.jobs:registry
    """
    file = file or _manifest_of(session)
    reviewed = review(_code_registry(session, file), file)
    if printer.wants_json:
        printer.json(_review_json(file, reviewed))
    elif reviewed.recorded is None:
        output.say(f"{file} does not exist yet.", "bold yellow")
        printer.next_step("manifest", "write", *_typed_path(printer))
    elif reviewed.changes:
        _print_changes(reviewed.changes)
        if reviewed.breaking:
            output.say(f"Breaking: this code cannot read all that {file} records.", "bold red")
        else:
            output.say(f"Nothing breaks, but {file} is outdated.", "bold yellow")
        command = "check" if reviewed.breaking else "write"
        printer.next_step("manifest", command, *_typed_path(printer))
    else:
        output.say(f"{file} is up to date: {_name_count(reviewed)}.", "bold green")
        printer.next_step("fixtures", "check")
    return int(bool(reviewed.changes))


def manifest_write(
    session: Session,
    printer: Printer,
    file: File = None,
    accept: Annotated[
        Texts, flag("--accept", "NAME", "Record the breaking changes of this name or pattern.")
    ] = None,
    quiet_for: QuietFor = "5m",
    ignore: Ignore = None,
) -> int:
    """Commit the file with the code. A breaking change is refused unless --accept names it. Where
    a store is set, a name or version that is not drained is never dropped.

    \b
    Example: jobctl manifest write --registry app.jobs:registry
    """
    file = file or _manifest_of(session)
    terms = drain_terms(session, quiet_for, ignore)
    checker = _code_registry(session, file)
    reviewed = review(checker, file, _stored_names(session, checker))
    refused = reviewed.unaccepted(accept or ())
    drops = any(each.drops for each in reviewed.changes)
    waiting = []
    if drops and session.settings.url:
        waiting = undrained(session.store, checker, reviewed.changes, terms)
    allowed = not refused and not waiting
    written = allowed and bool(reviewed.changes)
    if written:
        replace_text(file, reviewed.updated.text())
    if allowed and drops and not session.settings.url:
        # The store in the application's own settings is often a developer's, which proves nothing.
        output.note(
            "Whether the dropped jobs have drained was not checked. For that, name the deployed "
            "store with --url."
        )
    if printer.wants_json:
        held = [
            {"wire_name": c.wire_name, "version": c.version, "reasons": [*d.reasons, *d.doubts]}
            for c, d in waiting
        ]
        outcome = {"written": written, "outdated": not allowed, "not_drained": held}
        printer.json(_review_json(file, reviewed) | outcome)
    else:
        _print_written(printer, file, reviewed, refused, waiting)
    if allowed:
        return 0
    only_in_doubt = not refused and all(drain.drained is None for _, drain in waiting)
    return 3 if only_in_doubt else 1


def fixtures_capture(
    session: Session,
    printer: Printer,
    folder: Folder = None,
    raw: Annotated[bool, flag("--raw", None, "Keep the real values.")] = False,
) -> int:
    """Values, and keys that are data, are replaced with stand-ins that still decode. Files that
    are there already are kept. Exits 1 if a payload that should have a fixture could not get one.

    \b
    Example: jobctl fixtures capture --registry app.jobs:registry
    """
    folder = folder or _fixtures_of(session)
    with output.progress("Capturing") as progress:
        checker = session.code
        collected = capture(session.store, checker, folder, raw=raw, progress=progress)
    if collected.written and not (raw or checker):
        output.note(
            "With no --registry, enum members and nested field names were replaced too, and the "
            "fixtures were not tried. If one fails `fixtures check`, delete it and capture with "
            "a registry."
        )
    skipped = sorted(collected.skipped.items(), key=str)
    if printer.wants_json:
        left_out = [
            {"wire_name": name, "version": version, "reason": why, "count": count}
            for (name, version, why), count in skipped
        ]
        printer.json({"written": list(map(str, collected.written)), "skipped": left_out})
    else:
        printer.heading()
        output.say()
        for path in collected.written:
            output.say(path, wrap=False)
        for (name, version, why), count in skipped:
            subject = f"{output.name_of(name)} {output.version_of(version)}"
            output.say(f"Left out {pluralize(count)} of {subject}: {why}.", "yellow")
        values = "real" if raw else "stand-in"
        output.say(
            f"Saved {pluralize(len(collected.written), 'new fixture')}, with {values} values."
        )
        printer.next_step("fixtures", "check", *_typed_path(printer))
    return int(any(why != FAILING for _, _, why in collected.skipped))


def fixtures_check(session: Session, printer: Printer, folder: Folder = None) -> int:
    """Needs no store. Exits 1 if a fixture is not ok, or if a version that the registry reads has
    none, and 3 if some cannot be judged.

    \b
    Example: jobctl fixtures check --registry app.jobs:registry
    """
    outcome = check_fixtures(session.required_checker(), folder or _fixtures_of(session))
    code = 0
    if outcome.problems:
        code = 1 if outcome.breaking else 3
    if printer.wants_json:
        findings = [each._asdict() for each in outcome.problems]
        summary = {"checked": outcome.checked, "breaking": outcome.breaking}
        printer.json(summary | {"findings": findings})
        return code
    for each in outcome.problems:
        subject = each.file or f"{each.wire_name} {output.version_of(each.version)}"
        output.say(f"{each.verdict:16}{subject}", "red", indent=16)
        output.say(f"{'':16}{each.detail or ''}", "dim")
    result = pluralize(len(outcome.problems), "finding") if code else "all decode"
    checked = pluralize(outcome.checked, "fixture")
    output.say(f"Checked {checked}: {result}.", "bold red" if code else "bold green")
    printer.caveats()
    if any(each.verdict == "missing" for each in outcome.problems):
        printer.next_step("fixtures", "capture", *_typed_path(printer))
    else:
        printer.next_step("manifest", "check")
    return code


def _manifest_of(session: Session) -> Path:
    return session.settings.manifest or session.settings.in_app_folder(DEFAULT_FILE)


def _fixtures_of(session: Session) -> Path:
    return session.settings.fixtures or session.settings.in_app_folder(DEFAULT_FOLDER)


def _code_registry(session: Session, file: Path) -> Checker:
    """Return the Checker of the code, without the manifest that it is to be compared with."""
    session.leave_out_registry(file)
    if not session.code:
        raise UsageError(NEEDS_A_REGISTRY)
    return session.code


def _stored_names(session: Session, checker: Checker) -> set[str]:
    """Return the store's wire names, where the code may have handlers that it does not list."""
    has_store = session.settings.has_url or session.project.app_stores
    if not (
        has_store and any(app.modules or isinstance(app, DjangoHandlers) for app in checker.apps)
    ):
        return set()
    try:
        return names_in_store(session.store, checker)
    except JobctlError as error:
        output.note(f"The store was not read, so a name that only it shows is left out. {error}")
        return set()


def _typed_path(printer: Printer) -> list[Path]:
    """Return this command's argument, if it has one, for a suggested command."""
    return [path for key in ("file", "folder") if (path := printer.flags.get(key))]


def _as_pattern(names: list[str]) -> list[str]:
    """Return one pattern for many names, or else the few names themselves."""
    if len(names) <= _MOST_ACCEPT_FLAGS:
        return names
    packages = (name.split(".")[:-1] for name in names)
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*packages, strict=False))
    return [".".join([*(parts[0] for parts in shared), "*"])]


def _name_count(reviewed: ManifestDiff) -> str:
    return pluralize(len(reviewed.updated.jobs), "wire name")


def _review_json(file: Path, reviewed: ManifestDiff) -> dict[str, Any]:
    return {
        "file": str(file),
        "breaking": reviewed.breaking,
        "outdated": bool(reviewed.changes),
        "readers_first": any(each.readers_first for each in reviewed.changes),
        "findings": reviewed.changes,
    }


def _print_changes(changes: list[ManifestChange], *, written: bool = False) -> None:
    """Print each change with its fix. A breaking one that was `written` shows as accepted."""
    renames = [(each.wire_name, each.renamed_to) for each in changes if each.renamed_to]
    if renames:
        _print_renames(renames, written)
    changes = [each for each in changes if not each.renamed_to]
    for each in changes:
        if each.breaking and written:
            output.say(f"{'accepted':10}{each.wire_name}: {each.detail}", indent=10)
            continue
        label, style = ("breaking", "red") if each.breaking else ("safe", "")
        output.say(f"{label:10}{each.wire_name}: {each.detail}", style, indent=10)
        if each.fix:
            output.say(f"{'':10}{each.fix}", "dim")
    if changes:
        output.say()


def _print_renames(renames: list[tuple[str, str]], written: bool) -> None:
    """Print the names that look renamed as one table, with their fix once."""
    label, style = ("accepted", "") if written else ("breaking", "red")
    finding = "that looks renamed" if len(renames) == 1 else "that look renamed"
    text = f"{pluralize(len(renames), 'name')} {finding}. Stored jobs would have no handler."
    output.say(f"{label:10}{text}", style, indent=10)
    if not written:
        drain = f"{program()} drain-status NAME"
        output.say(f"{'':10}Keep each old name until `{drain}` says drained.", "dim")
    output.say()
    print_rename_table(renames)
    output.say()


def _print_written(
    printer: Printer,
    file: Path,
    reviewed: ManifestDiff,
    refused: list[str],
    waiting: list[tuple[ManifestChange, Drain]],
) -> None:
    """Print the outcome of `manifest write`: the changes, and what stopped it if anything did."""
    _print_changes(reviewed.changes if reviewed.recorded else [], written=not (refused or waiting))
    for change, drain in waiting:
        subject = change.wire_name + (f" v{change.version}" if change.version else "")
        state = "is not drained" if drain.drained is False else "may not be drained"
        output.say(f"Not written: {subject} {state}.", "bold red")
        for text in drain.reasons or drain.doubts:
            output.say(f"- {text}")
    if waiting:
        change = waiting[0][0]
        version = ("--version", change.version) if change.version else ()
        printer.next_step("drain-status", change.wire_name, *version)
    elif refused:
        accepts = " ".join(f"--accept {shlex.quote(name)}" for name in _as_pattern(refused))
        output.say("Not written: the change is breaking.", "bold red")
        output.say(f"If no stored job is affected, add {accepts}.")
        printer.next_step("decode", *refused)
    else:
        done = f"Wrote {file}" if reviewed.changes else f"{file} is up to date"
        output.say(f"{done}: {_name_count(reviewed)}.", "bold green")
        if reviewed.changes:
            output.say("Commit it with the code.")
        printer.next_step("manifest", "check", *_typed_path(printer))

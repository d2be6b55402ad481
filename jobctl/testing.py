"""Runs `manifest check` and `fixtures check` in a test: `check_contracts(registry)`."""

from os import PathLike
from pathlib import Path

from jobctl.compat.fixtures import DEFAULT_FOLDER, check_fixtures
from jobctl.compat.manifest import DEFAULT_FILE
from jobctl.compat.manifest_diff import review
from jobctl.config.registry_loader import combine


def check_contracts(
    *registries: object,
    manifest: str | PathLike[str] = DEFAULT_FILE,
    fixtures: str | PathLike[str] = DEFAULT_FOLDER,
) -> None:
    """Fail unless `jobctl manifest check` and `jobctl fixtures check` would both pass.

    Each of `registries` is a Registry, a queue's app or broker, or a module of handlers.
    """
    __tracebackhide__ = True
    checker = combine(registries)
    reviewed = review(checker, Path(manifest))
    lines = [f"{c.wire_name}: {c.detail}. {c.fix}".rstrip() for c in reviewed.changes]
    if reviewed.recorded is None:
        lines = [f"{manifest} does not exist. Run `jobctl manifest write`."]
    elif reviewed.breaking:
        lines.insert(0, f"This code breaks payloads that {manifest} records.")
    elif lines:
        lines.insert(0, f"{manifest} is outdated. Run `jobctl manifest write`.")
    for problem in check_fixtures(checker, Path(fixtures)).problems:
        subject = problem.file or f"{problem.wire_name} version {problem.version}"
        lines.append(f"{subject}: {problem.verdict}: {problem.detail}")
    if lines:
        raise AssertionError("\n".join(lines))

"""Compares the code with the manifests that live workers publish, where no file records it."""

from collections.abc import Collection

from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.compat.manifest import Manifest, describe
from jobctl.compat.manifest_diff import compare
from jobctl.registry.checker import Checker


def breaking_changes(code: Checker, deployed: Collection[Manifest]) -> dict[str, str]:
    """Return the first breaking change to the payload of each name that the code still has."""
    if not (deployed and (code.apps or code.contracts)):
        return {}
    with stdout_to_stderr():
        described = describe(code, [name for each in deployed for name in each.owners()])
    found: dict[str, str] = {}
    for manifest in deployed:
        # `compare` writes into the new manifest.
        old, new = manifest.model_copy(deep=True), described.model_copy(deep=True)
        for name in old.jobs.keys() & new.jobs.keys():
            if new.jobs[name].payload is None:
                # The code was given without its contracts, so only the handlers can be compared.
                old.jobs[name].versions = {}
        for change in compare(old, new):
            if change.breaking and not change.drops and change.wire_name in new.jobs:
                found.setdefault(change.wire_name, change.detail)
    return found

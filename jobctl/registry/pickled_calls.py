"""Judges a call that holds pickled objects, without unpickling them."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jobctl.formats.pickled_objects import MethodCall, PickledName, opaques_in, pickled_names
from jobctl.model import OK, Call, CheckResult, Verdict
from jobctl.registry.code_lookup import CodeLookup, NotFound
from jobctl.registry.failures import quoted

_NEEDS_CODE = CheckResult(
    Verdict.UNCHECKED, "its pickle names classes, which only the code as a --registry can look up"
)


class PickledCalls:
    """Checks that the classes of a pickle exist. `lookup` is None where no code is loaded."""

    def __init__(self, lookup: CodeLookup | None) -> None:
        self._lookup = lookup
        self._result_on = lru_cache(1024)(self._look_up)

    def check(self, rule: Callable[[Call], Any], call: Call, *, only_binds: bool) -> Any:
        """Apply `rule` to a call that has an Opaque, unless a class is missing.

        `only_binds` says that the rule reads no values, so that an Opaque will do for one.
        """
        if (names := pickled_names(call)) is None:
            return rule(call)
        if isinstance(call, MethodCall):
            # The method's own class is found with its name.
            names = frozenset(each for each in names if str(each) != call.owner.type_name)
            only_binds = only_binds or not any(opaques_in((call.args, call.kwargs)))
        classes = self._result_on(names)
        check_result = rule(replace(call, has_opaque=not only_binds))
        verdict = check_result.verdict if isinstance(check_result, CheckResult) else Verdict.OK
        if classes.verdict is Verdict.UNDECODABLE and verdict is not Verdict.NO_HANDLER:
            return classes
        if classes is not OK and verdict in (Verdict.OK, Verdict.LOSSY):
            return classes
        return check_result

    def _look_up(self, names: frozenset[PickledName]) -> CheckResult:
        """Return whether a worker would find all these names."""
        if not self._lookup:
            return _NEEDS_CODE if names else OK
        found = {str(each): self._lookup.pickled(each) for each in sorted(names)}
        if missing := [name for name, value in found.items() if value is NotFound.MISSING]:
            detail = f"its pickle names {quoted(missing)}, which the code does not have"
            return CheckResult(Verdict.UNDECODABLE, detail)
        if unknown := [name for name, value in found.items() if value is NotFound.NOT_IMPORTED]:
            detail = f"its pickle names {quoted(unknown)}, whose module no --registry has loaded"
            return CheckResult(Verdict.UNCHECKED, detail)
        return OK

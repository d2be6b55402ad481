"""Parses the `[names."NAME"]` tables of the settings file."""

from collections.abc import Mapping
from typing import Any

from jobctl.common.name_rules import NameRules, Rules
from jobctl.common.option_values import choices, known_keys
from jobctl.errors import UsageError
from jobctl.formats import payload_paths
from jobctl.model import Verdict

_ALLOWABLE = [verdict for verdict in Verdict if verdict is not Verdict.OK]


def parse_names(tables: Mapping[str, Any]) -> NameRules:
    """Return the rules of a `[names]` table, or raise UsageError."""
    return NameRules({name: _parse_table(name, table) for name, table in tables.items()})


def _parse_table(name: str, table: object) -> dict[str, Any]:
    if not name.strip():
        raise UsageError('[names.""] has no name. Write it like [names."app.run_job"].')
    if not isinstance(table, dict):
        raise UsageError(f"'{name}' in [names] must be in a table, like [names.\"app.run_job\"].")
    if dotted := _unquoted_name(name, table):
        raise UsageError(f'[names.{dotted}] needs quotes around the name: [names."{dotted}"].')
    where = f'[names."{name}"]'
    fields = dict(known_keys(table, Rules._fields, where))
    if "dispatch" in fields:
        fields["dispatch"] = _parse_path(fields["dispatch"], f"dispatch in {where}")
    if "allow" in fields:
        fields["allow"] = _parse_verdicts(fields["allow"], f"allow in {where}")
    if not isinstance(fields.get("exact", False), bool):
        raise UsageError(f"exact in {where} must be true or false, with no quotes.")
    return fields


def _unquoted_name(name: str, table: Mapping[str, Any]) -> str | None:
    """Return the whole name, if TOML has split it into nested tables at its dots."""
    for key, value in table.items():
        if isinstance(value, dict):
            return _unquoted_name(f"{name}.{key}", value) or f"{name}.{key}"
    return None


def _parse_path(value: object, where: str) -> payload_paths.Path | None:
    """Parse a payload path. `false` turns off one that a pattern or the file's top level set."""
    if value is False:
        return None
    if value is True or not isinstance(value, str | int) or str(value).startswith("-"):
        raise UsageError(f'{where} must be a payload path, like "0" or "job.name".')
    return payload_paths.typed(str(value), where)


def _parse_verdicts(value: object, where: str) -> frozenset[Verdict]:
    words = value if isinstance(value, list) else [value]
    if not all(isinstance(word, str) for word in words):
        raise UsageError(f'{where} must be a list of verdicts, like ["unchecked"].')
    return choices(map(str, words), _ALLOWABLE, where)

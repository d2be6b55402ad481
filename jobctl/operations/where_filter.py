"""Decides whether a payload passes `--where`, or that this cannot be told."""

from collections.abc import Sequence

from jobctl.formats import payload_paths
from jobctl.formats.payload import call_payload, load_json
from jobctl.formats.payload_paths import ABSENT, Path
from jobctl.model import Body, Call, Opaque, Unreadable


def passes_where(body: Body, where: Sequence[tuple[Path, str]]) -> bool | None:
    """Return whether a payload has each value at its path, or None if it cannot be read."""
    if (call := payload_paths.as_call(body)) is None:
        value = load_json(body) if isinstance(body, bytes | str) else body
        # A JSON string may be the real payload, encoded once more. A number or null has no paths.
        return None if isinstance(value, Unreadable | str) else False
    results = [_passes_at(call, path, text) for path, text in where]
    if False in results:
        return False
    return None if None in results else True


def may_have_path(call: Call, path: Path) -> bool:
    """Return whether a payload has a value at `path`, or a pickled object that may have it."""
    place = payload_paths.locate(call.args, call_payload(call), path)
    return bool(place and place.value is not ABSENT) or _meets_opaque(call, path)


def _passes_at(call: Call, path: Path, text: str) -> bool | None:
    if payload_paths.matches(call, path, text):
        return True
    return None if _meets_opaque(call, path) else False


def _meets_opaque(call: Call, path: Path) -> bool:
    """Return whether a path leads to or into a pickled object that jobctl does not rebuild."""
    if not call.has_opaque:
        return False
    named = call_payload(call)
    places = (payload_paths.locate(call.args, named, path[:n]) for n in range(1, len(path) + 1))
    return any(place and isinstance(place.value, Opaque) for place in places)

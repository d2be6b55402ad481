"""Searches for a name that is no wire name in the store: in payloads, and among queue names."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jobctl.formats import payload_paths
from jobctl.formats.payload import call_payload, load_json
from jobctl.formats.payload_paths import Path
from jobctl.formats.pickled_objects import pickled_names
from jobctl.model import Body, Call, Job, Schedule, Unreadable
from jobctl.operations.drain_model import Mention, Question

# An index, or a key that looks like a field's name. Any other may be a value, and is not printed.
_FIELD = re.compile(r"\d{1,3}|[A-Za-z_$][A-Za-z_$-]{0,39}\d{0,2}")


class PayloadSearch:
    """Finds the first job or schedule that mentions each of some names."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        spellings = [re.escape(name.encode(errors="surrogatepass")) for name in names]
        # JSON may spell a name with escapes, so text with a backslash is always parsed.
        self._may_mention = re.compile(b"|".join([rb"\\", *spellings])).search
        self.mentions: dict[str, Mention] = {}
        self.unreadable = 0  # how many payloads could not be searched

    def read(self, items: Iterable[Job | Schedule], noun: str) -> None:
        """Search the wire name and payload of each. `noun` is what a mention calls one."""
        for item in items:
            if len(self.mentions) == len(self._names):
                return
            if not item.wire_name:
                continue  # a drain has a doubt of its own for these
            if (name := _class_of(item.wire_name)) in self._names:
                where = f"It is the class of the method {item.wire_name}, the name of a {noun}."
                self.mentions.setdefault(name, Mention(where, Question(item.wire_name)))
            for name, path, value in self._search(item.body):
                if name not in self.mentions:
                    self.mentions[name] = _payload_mention(item, noun, path, value)

    def _search(self, body: Body) -> Iterator[tuple[str, Path, object]]:
        """Yield each of the names that a body holds, with its path and the value there."""
        payload: Any = body
        if isinstance(body, str | bytes):
            raw = body.encode(errors="surrogatepass") if isinstance(body, str) else body
            if not self._may_mention(raw):
                return
            payload = load_json(raw)
        if isinstance(payload, Unreadable):
            self.unreadable += 1
        elif isinstance(payload, Call):
            fields = call_payload(payload)
            yield from self._search_value(fields, ())
            if fields is payload.kwargs:
                yield from self._search_value(list(payload.args), ())
            if payload.has_opaque:
                for pickled in pickled_names(payload) or ():
                    yield from ((name, (), pickled) for name in self._named_by(str(pickled)))
        else:
            yield from self._search_value(payload, ())

    def _search_value(self, value: Any, path: Path) -> Iterator[tuple[str, Path, object]]:
        """Yield the names in a value, at any depth. A mapping's keys are fields, not names."""
        if isinstance(value, str):
            yield from ((name, path, value) for name in self._named_by(value))
            if value.startswith(("{", "[")) and not path.count(""):
                # JSON inside a string. The empty step marks a path that --where cannot follow.
                yield from self._search_value(load_json(value), (*path, ""))
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from self._search_value(item, (*path, str(key)))
        elif isinstance(value, list | tuple | set | frozenset):
            for index, item in enumerate(value):
                yield from self._search_value(item, (*path, str(index)))

    def _named_by(self, text: str) -> frozenset[str]:
        """Return the name that `text` is, or whose method it is."""
        return self._names.intersection([text, _class_of(text)])


def _class_of(path: str) -> str:
    """Return `jobs.Sync` for `jobs.Sync.handle`, and an empty string for what is no method."""
    owner, _, method = path.rpartition(".")
    is_class = owner.rpartition(".")[2].lstrip("_")[:1].isupper()
    return owner if is_class and method.isidentifier() and not method[0].isupper() else ""


def _payload_mention(item: Job | Schedule, noun: str, path: Path, value: object) -> Mention:
    """Return the mention of a name in a payload, with a --where if one would find it there."""
    where = f"It is in the payload of a {noun} named {item.wire_name}"
    call = payload_paths.as_call(item.body)
    is_printable = path and all(map(_FIELD.fullmatch, path))
    if (
        is_printable
        and call
        and isinstance(value, str)
        and payload_paths.matches(call, path, value)
    ):
        question = Question(item.wire_name, where=((path, value),))
        return Mention(f"{where}, at {payload_paths.spelled(path)}.", question)
    return Mention(f"{where}.", Question(item.wire_name))

"""Searches the lists of Kombu messages that are no task queues. Their bodies are in base64."""

import re

from jobctl.backends.gaps import KeySearch
from jobctl.backends.redis.list_paging import read_lists
from jobctl.backends.redis.unknown_keys import key_pattern
from jobctl.formats.payload import load_json
from jobctl.systems.celery.job_format import is_envelope, unpack_body
from jobctl.systems.celery.keys import Namespace

_MOST_BYTES = 64 << 20


def search_bodies(space: Namespace, names: frozenset[str]) -> KeySearch:
    """Search the unpacked body of each such message for the names."""
    patterns = {
        name: re.compile(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(name.encode(errors="replace")))
        for name in names
    }
    hits: dict[str, str] = {}
    size = 0
    for key, entries in read_lists(space.server, sorted(space.other_message_lists())):
        for envelope in filter(is_envelope, map(load_json, entries)):
            if isinstance(body := unpack_body(envelope), bytes):
                hits |= {
                    name: key_pattern(key) for name, each in patterns.items() if each.search(body)
                }
        size += sum(map(len, entries))
        if size > _MOST_BYTES:
            return KeySearch(hits, is_whole=False)
    return KeySearch(hits)

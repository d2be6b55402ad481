"""Feeds jobctl's readers damaged input, under a cap on time and memory.

Each input must give an answer or one clear error. The long run: `python -m tests.faults.fuzz N`.
"""

import json
import os
import pickle
import random
import resource
import signal
import sys
import tempfile
import traceback
import zlib
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import redis

from jobctl.model import UNFINISHED, State
from tests.contract.conftest import REGISTRY
from tests.contract.shortcuts import emails
from tests.faults.rounds import servers
from tests.harnesses import all_harnesses
from tests.support.command import jobctl
from tests.support.redis_keys import snapshot

_SECONDS = 60
_BYTES = 1 << 30
_ODD_VALUES = [
    *(None, True, -1, 0, 1.5, 1e308, float("nan"), 10**30, -(10**18), "", "x", "\ud800", "\0"),
    *([], [None], [[]], {}, {"a": {}}, "9999-99-99", "9" * 5000, "a" * 3000 + "@"),
]
_ODD_BYTES = [
    *(b"", b"\xff\xfe", b"\0", b"null", b"-1", b"nan", b"1e999", b"9" * 30, b"[" * 3000),
    *(b'"', b"'", b"\\", b"\x1b[2J", b"\r\n", b"=(" * 500, b"a-" * 2000, b"{" * 500),
]


def damaged(data, dice):
    """`data` with one thing wrong, inside its compression or its structure where it has any."""
    if dice.random() < 0.85:
        with suppress(zlib.error):
            return zlib.compress(damaged(zlib.decompress(data), dice))
    if dice.random() < 0.7:
        with suppress(ValueError, RecursionError):
            return json.dumps(_replaced(json.loads(data), dice)).encode()
        if data.startswith(b"\x80"):
            return pickle.dumps(_replaced(("send-email", None, (), emails(1)[0]), dice))
    start = dice.randint(0, len(data))
    end = dice.choice([start, start + 1, start + 8, len(data)])
    head = data[:start] if dice.random() < 0.8 else b""
    return head + dice.choice([*_ODD_BYTES, dice.randbytes(4)]) + data[end:]


def _replaced(value, dice):
    if value and isinstance(value, dict) and dice.random() < 0.9:
        key = dice.choice(sorted(value))
        rest = {other: each for other, each in value.items() if other != key}
        return rest if dice.random() < 0.2 else {**rest, key: _replaced(value[key], dice)}
    if value and isinstance(value, list | tuple) and dice.random() < 0.9:
        at = dice.randrange(len(value))
        return type(value)([*value[:at], _replaced(value[at], dice), *value[at + 1 :]])
    return dice.choice(_ODD_VALUES)


def run(*words):
    result = jobctl(*words)
    assert "Traceback (most recent call last)" not in result.err, (words, result.err)
    assert result.out or result.err.startswith("jobctl: "), (words, result.err)
    assert result.code in (0, 1, 2, 3)
    return result


def stored_jobs(queue, dice):
    """One damaged job never stops a count, a list or a decode, and they all agree."""
    for state in sorted(queue.states & UNFINISHED):
        errors = [damaged(b"KeyError: 'to' at 10.0.0.1", dice) for _ in range(3)]
        for error in errors:
            text = error.decode(errors="replace").replace("\0", "")
            queue.add(state, "send-email", emails(1), version=dice.randint(1, 2), error=text)
    (_damage_redis if queue.engine == "redis" else _damage_payloads)(queue, dice)
    where = ("--url", queue.url, "--registry", "contracts_of_app:registry")
    listing, status, decoded = (
        run(each, "--json", *where) for each in ("list", "status", "decode")
    )
    assert (listing.code, status.code) == (0, 0), listing.err + status.err
    counted = sum(each["count"] for each in status.json["counts"])
    assert listing.json["total"] == counted == decoded.json["checked"]
    assert "Traceback" not in run("check", *where).out
    for words in (["list"], ["export"], ["drain-status", "send-email"], ["doctor"]):
        assert run(*words, *where).out, words
    for job in dice.sample(listing.json["jobs"], 3):
        assert run("show", "--payload", *where, "--", job["id"]).code == 0
    requeued = run("requeue", "--state", "quarantined,dead,failed", "--yes", *where)
    assert requeued.code in (0, 1), requeued.err


def _damage_redis(queue, dice):
    with redis.Redis.from_url(queue.url) as client:
        for key, (value, _) in snapshot(client).items():
            if isinstance(value, dict):
                for field in sorted(value):
                    if dice.random() < 0.15:
                        client.hset(key, field, damaged(value[field], dice))
            elif client.type(key) == b"list":
                for at, element in enumerate(value):
                    if dice.random() < 0.3:
                        client.lset(key, at, damaged(element, dice))


def _damage_payloads(queue, dice):
    for _ in range(10):
        payload = _replaced({**emails(1)[0], "_v": 2}, dice)
        # Postgres itself refuses some of these, and then there is nothing to read.
        with suppress(Exception):
            queue.add(dice.choice([State.READY, queue.stranded]), "send-email", [payload])


def user_files(queue, dice):
    """Manifests, fixtures, settings, journals, archives and the answers of an exec: decoder."""
    queue.add(queue.stranded, "send-email", emails(3))
    store, code = ("--url", queue.url), ("--registry", "contracts_of_app:registry")
    run("manifest", "write", *code)
    run("fixtures", "capture", *code, *store)
    run("discard", "--limit", "2", "--yes", "--archive", "archive.jsonl", *store)
    Path("jobctl.toml").write_text(
        'timeout = "9s"\n[check.warn]\ndead = 1\n[window]\ndead = "1d"\n'
    )
    Path("answers").write_text('{"verdict": "lossy", "detail": "x"}\n')
    Path("probed").write_text('{"verdict": "no-handler"}\n')
    decoder = "exec:sh -c 'read probe; cat probed; read job; cat answers'"
    readers = {
        "jobs.manifest.json": [
            ["manifest", "check", *code],
            ["decode", "--registry", "jobs.manifest.json", *store],
        ],
        "tests/payloads/send-email/v1.json": [["fixtures", "check", *code]],
        "jobctl.toml": [["drain-status", "send-email", *store], ["check", *store]],
        "journal.jsonl": [["history"], ["requeue", "--dry-run", "--force", *store]],
        "archive.jsonl": [["restore", "archive.jsonl", "--dry-run", *store]],
        "answers": [["decode", "--registry", decoder, *store]],
    }
    for name, commands in readers.items():
        path = Path(name)
        clean = path.read_bytes()
        parts = clean.splitlines() if name.endswith("jsonl") else [clean]
        for _ in range(5):
            path.write_bytes(b"\n".join(damaged(part, dice) for part in parts) + b"\n")
            for words in commands:
                assert "Traceback" not in run(*words).out
        path.write_bytes(clean)


def survives(target, harness, server, seed):
    """Run one round in a process of its own. Returns what went wrong, if anything did."""
    with tempfile.TemporaryDirectory() as folder:
        url = server.new_database() if server else f"sqlite:///{folder}/queue.db"
        report = Path(folder, "report")
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                os.environ.update(JOBCTL_DEBUG="1", JOBCTL_JOURNAL="journal.jsonl")
                Path("contracts_of_app.py").write_text(REGISTRY)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_SECONDS)
                resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
                with closing(harness(url)) as queue:
                    target(queue, random.Random(seed))
            except BaseException:
                report.write_text(traceback.format_exc(), errors="backslashreplace")
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        if server:
            server.drop_database(url)
        return f"died with {status}" if status else report.read_text() if report.exists() else None


def cases():
    harnesses = all_harnesses()
    files = [(user_files, each) for each in harnesses if each.label == "table-sqlite"]
    return [*files, *((stored_jobs, each) for each in harnesses)]


if __name__ == "__main__":
    failures = 0
    with ExitStack() as stack:
        running = servers(stack, ("postgres", "redis"))
        for target, harness in cases():
            if sys.argv[2:] and not {harness.label, target.__name__} & set(sys.argv[2:]):
                continue
            for seed in range(int(sys.argv[1])):
                if failure := survives(target, harness, running.get(harness.engine), seed):
                    failures += 1
                    print(f"{target.__name__} on {harness.label}, seed {seed}:\n{failure}")
    sys.exit(f"{failures} rounds failed" if failures else 0)

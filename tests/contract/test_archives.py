import json
import shutil
import stat
from pathlib import Path

from jobctl.model import UNFINISHED, State
from tests.contract.shortcuts import emails, ids, listed, needs, parked_ids, requeue
from tests.support.command import jobctl

PAYLOADS = [{"to": "é", "big": 2**80}, {"to": "b"}]


def discard(queue, *words):
    return jobctl("discard", "--state", queue.stranded, "--yes", "--json", *words)


def test_export_saves_jobs_of_every_state_whole(queue):
    made = [queue.add(state, "send-email", PAYLOADS) for state in queue.states & UNFINISHED]

    lines = [json.loads(line) for line in jobctl("export", "send-email").out.splitlines()]

    nested = 2 * len({line["state"] for line in lines} ^ (queue.states & UNFINISHED))
    assert {line["state"] for line in lines} >= queue.states & UNFINISHED - {State.BLOCKED}
    assert len(lines) == sum(map(len, made)) - nested
    assert all(line["payload"] in PAYLOADS and line["record"] for line in lines)


def test_discard_then_restore_leaves_the_jobs_as_they_were(queue):
    made = queue.add(queue.stranded, "send-email", PAYLOADS)
    live = queue.add(queue.waiting, "send-email", emails(1))

    def described():
        return [{**job, "expires_at": bool(job["expires_at"])} for job in listed()]

    before = described()

    result = discard(queue)
    assert (result.code, result.json["discarded"]) == (0, 2), result.text
    archive = Path(result.json["archive"])
    assert stat.S_IMODE(archive.stat().st_mode) == 0o600
    assert ids() == live
    queue.verify()

    result = jobctl("restore", archive, "--json")
    assert (result.code, result.json["restored"]) == (0, 2), result.text
    assert sorted(described(), key=str) == sorted(before, key=str)
    queue.verify()

    assert requeue(queue, "--force").code == 0
    assert dict(queue.work()) == dict(zip(made, PAYLOADS, strict=True))


def test_a_restore_happens_once_only(queue, tmp_path):
    queue.add(queue.stranded, "send-email", emails(2))
    discard(queue, "--archive", "saved.jsonl")
    shutil.copy("saved.jsonl", "copy.jsonl")
    assert jobctl("restore", "saved.jsonl").code == 0

    elsewhere = ("--journal", tmp_path / "another-host.jsonl")
    present = jobctl("restore", "copy.jsonl", "--json", *elsewhere)
    why = "already-restored" if queue.engine == "redis" else "already-present"
    assert (present.code, present.json["skipped"]) == (1, {why: 2})
    requeue(queue, "--force")
    queue.work()
    for words in (["copy.jsonl"], ["saved.jsonl", *elsewhere]):
        again = jobctl("restore", "--json", *words)
        assert (again.code, again.json["skipped"]) == (1, {"already-restored": 2})
    assert ids() == []


def test_an_export_cannot_be_restored(queue):
    queue.add(queue.stranded, "send-email", emails(1))
    assert jobctl("export", "-o", "export.jsonl").code == 0

    result = jobctl("restore", "export.jsonl")

    assert result.code == 2
    assert "is an export" in result.text
    assert stat.S_IMODE(Path("export.jsonl").stat().st_mode) == 0o600


def test_nothing_is_deleted_unless_the_archive_is_written(queue):
    queue.add(queue.stranded, "send-email", emails(2))
    Path("a-file").write_text("mine")

    assert discard(queue, "--archive", "a-file/saved.jsonl").code == 3
    assert discard(queue, "--archive", "a-file").code == 2
    assert len(parked_ids()) == 2
    assert Path("a-file").read_text() == "mine"


@needs("corrupt")
def test_corrupt_jobs_can_be_discarded_and_restored(queue):
    corrupt = queue.add_corrupt(queue.stranded)

    result = jobctl("discard", "--id", "-", "--yes", "--json", stdin="\n".join(corrupt))

    assert (result.code, ids()) == (0, []), result.text
    assert jobctl("restore", result.json["archive"]).code == 0
    assert ids() == sorted(corrupt)


def test_a_damaged_record_is_skipped_and_the_others_are_restored(queue):
    made = queue.add(queue.stranded, "send-email", emails(3))
    archive = Path(discard(queue).json["archive"])
    first, *rest = map(json.loads, archive.read_text().splitlines())
    archive.write_text("\n".join(map(json.dumps, [first | {"record": {"?": 1}}, *rest])))

    result = jobctl("restore", archive, "--json")

    assert (result.code, result.json["skipped"]) == (1, {"corrupt": 1}), result.text
    assert ids() == sorted(set(made) - {first["id"]})


def test_a_record_900_levels_deep_is_skipped_and_the_others_are_restored(queue):
    made = queue.add(queue.stranded, "send-email", emails(2))
    archive = Path(discard(queue).json["archive"])
    deep = '"record":{"deep":' + "[" * 900 + "]" * 900 + ","
    archive.write_text(archive.read_text().replace('"record":{', deep, 1))

    result = jobctl("restore", archive, "--json")

    assert (result.code, result.json["skipped"]) == (1, {"corrupt": 1}), result.text
    assert len(set(ids()) & set(made)) == 1

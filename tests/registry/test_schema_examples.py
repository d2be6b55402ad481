"""The examples that export schemas, with jobctl's answers held against the real workers."""

import json
import shlex
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, listed
from tests.harnesses.bullmq import BullMQ
from tests.harnesses.river import River, built
from tests.registry.helpers import load, rule
from tests.support import headgate
from tests.support.bullmq import environment, node
from tests.support.command import jobctl
from tests.support.headgate_fixtures import open_queue, queue  # noqa: F401
from tests.support.servers import ROOT, wait_for

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"

# Each change to examples/zod/jobs.js: the old text, the new text, and what becomes of a stored job.
ZOD_CHANGES = {
    "add-optional": ("to:", "cc: z.string().optional(), to:", "ok"),
    "add-required": ("to:", "cc: z.string(), to:", "undecodable"),
    "rename": ("subject:", "title:", "lossy"),
    "change-type": ('z.string().default("")', "z.number().default(0)", "undecodable"),
    "remove-enum-member": (', "high"', "", "undecodable"),
    "remove-handler": ('"send-email"', '"other"', "no-handler"),
}
KEEP_TYPE = {
    "remove-handler-keep-type": (
        'const handlers = {\n  "send-email"',
        "payloads.other = z.object({});\nconst handlers = {\n  other",
        "no-handler",
    )
}
# The changes are in tests/river_app/jobs/changes.go.
GO_CHANGES = {change: each[2] for change, each in ZOD_CHANGES.items()} | {"add-required": "ok"}


def record_the_deployed_code():
    assert jobctl("manifest", "write", "--registry", "schemas").code == 0
    assert jobctl("preflight", "--registry", "schemas").code == 0


def prediction():
    """Return the one job's verdict, having checked that the gates agree with it."""
    [job] = listed("--registry", "schemas")
    is_safe = job["verdict"] == "ok"
    reviewed = jobctl("manifest", "check", "--json", "--registry", "schemas")
    assert (reviewed.json["outdated"], reviewed.json["breaking"]) == (True, not is_safe)
    assert jobctl("manifest", "write", "--registry", "schemas").code == (0 if is_safe else 1)
    assert jobctl("preflight", "--registry", "schemas").code == (0 if is_safe else 1)
    return job["verdict"]


def outcome(stored, received):
    """Return what the worker made of the one job. `received` is what its handler got, if it ran."""
    if received is None:
        [job] = listed()
        # River stores the error of a type's own UnmarshalText as it would a handler's.
        is_refused_by_type = "unknown speed" in jobctl("show", job["id"], "--json").out
        return "undecodable" if is_refused_by_type else job["reason"]
    return "ok" if all(value in received.values() for value in stored.values()) else "lossy"


@pytest.mark.parametrize("change", ZOD_CHANGES | KEEP_TYPE)
def test_zod_schemas_predict_the_bullmq_worker(change, redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    old, new, expected = (ZOD_CHANGES | KEEP_TYPE)[change]
    stored = {"to": "a@example.com", "subject": "Hello", "priority": "high"}
    shutil.copytree(EXAMPLES / "zod", ".", dirs_exist_ok=True)
    with closing(BullMQ(redis_url)) as bullmq:
        [job_id] = bullmq.enqueue("send-email", [stored])
        subprocess.run([node(), "schemas.js"], env=environment(), check=True)
        record_the_deployed_code()

        Path("jobs.js").write_text(Path("jobs.js").read_text().replace(old, new))
        subprocess.run([node(), "schemas.js"], env=environment(), check=True)
        predicted = prediction()

        with bullmq.worker(module=str(Path("jobs.js").absolute())):
            wait_for(lambda: not counts("--state", "ready,running"))
        returned = bullmq.client.hget(bullmq.key(job_id), "returnvalue")
        assert predicted == outcome(stored, json.loads(returned or "null")) == expected


@pytest.mark.parametrize("change", GO_CHANGES)
def test_go_schemas_predict_the_river_worker(change, postgres_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    stored = {"note": "Ring twice", "speed": "fast", "tags": None}
    with closing(River(postgres_url)) as river:
        river.enqueue("order", [stored], max_attempts=1)
        monkeypatch.setenv("SHOP_CHANGE", "none")
        subprocess.run([built("schemas")], check=True)
        record_the_deployed_code()

        monkeypatch.setenv("SHOP_CHANGE", change)
        subprocess.run([built("schemas")], check=True)
        predicted = prediction()

        with river.worker() as runs:
            wait_for(lambda: not counts("--state", "ready,running"))
            received = next((task for _, task in runs()), None)
        assert predicted == outcome(stored, received) == GO_CHANGES[change]


def test_schemars_schemas_predict_the_headgate_worker(queue):  # noqa: F811
    subprocess.run([headgate.app(), "schemas"], check=True)
    queue.add(State.READY, "runs.record", [{"any": ["thing"]}])
    queue.enqueue("email:welcome", [{"address": "a"}], version=1)
    queue.enqueue("email:welcome", [{"email": "a"}], version=2)
    queue.enqueue("email:welcome", [{"email": "a", "locale": "fr"}], version=3)
    record_the_deployed_code()
    bad = queue.enqueue("email:welcome", [{"email": "a"}, {"address": 7}], version=1)

    verdicts = {job["id"]: job["verdict"] for job in listed("--registry", "schemas")}
    with queue.native.worker() as ran:
        wait_for(lambda: not counts("--state", "ready,running"))

    assert {each for each in verdicts if verdicts[each] == "undecodable"} == set(bad)
    assert {job["id"] for job in listed("--state", "quarantined")} == set(bad)
    assert len(ran) == list(verdicts.values()).count("ok") == 4


def test_fixtures_get_stand_ins_for_zods_formats(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    shutil.copytree(EXAMPLES / "zod", ".", dirs_exist_ok=True)
    fields = "id: z.uuid(), at: z.iso.datetime(), n: z.int().positive(), url: z.url(), to:"
    Path("jobs.js").write_text(Path("jobs.js").read_text().replace("to:", fields))
    subprocess.run([node(), "schemas.js"], env=environment(), check=True)
    private = {
        "id": "3f2b8c1e-7d4a-4e6b-9a51-0c8d2e7f6b34",
        "at": "2031-05-17T09:30:00.000Z",
        "n": 4242,
        "url": "https://shop.example/secret",
        "to": "ann@shop.example",
    }
    with closing(BullMQ(redis_url)) as bullmq:
        bullmq.enqueue("send-email", [private | {"priority": "low"}])

        assert jobctl("fixtures", "capture", "--registry", "schemas").code == 0

    saved = json.loads(Path("tests/payloads/send-email/v1.json").read_text())
    assert all(saved[key] != value for key, value in private.items())
    assert jobctl("fixtures", "check", "--registry", "schemas").code == 0


def test_the_node_decoder_finds_a_rename():
    command = shlex.join([node(), str(EXAMPLES / "node" / "decode.js")])

    with closing(load(f"exec:{command}")) as checker:
        assert rule(checker, "send-email", {"to": "a", "_v": 1}).verdict == "ok"
        renamed = rule(checker, "send-email", {"to": "a", "title": "Hello"})

    assert (renamed.verdict, renamed.detail) == ("lossy", "stored key 'title' is dropped")

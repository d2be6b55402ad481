import json
import shutil
import subprocess
from contextlib import contextmanager

import redis

from tests.deploys import rules
from tests.deploys.drawing import CHANGES, Field, order_fields
from tests.deploys.systems.base import System
from tests.support.bullmq import Native, environment, node
from tests.support.servers import ROOT

_TYPES = {
    "text": "z.string()",
    "number": "z.number()",
    "list": "z.array(z.string())",
    "speed": 'z.enum(["slow", "fast"])',
    "slow": 'z.enum(["slow"])',
}
# With `ownErrors` the processor throws what it likes, and not what examples/zod/jobs.js does.
_JOBS = """\
const fs = require("node:fs");
const { z } = require("zod");

const payloads = { PAYLOADS };
const { log, ownErrors } = SETTINGS;

async function processor({ name, data }) {
  if (!Object.hasOwn(payloads, name)) {
    throw new Error(ownErrors ? "Not implemented" : `no-handler: ${name}`);
  }
  const parsed = payloads[name].safeParse(data);
  if (!parsed.success) throw new Error(ownErrors ? "Bad request" : "undecodable: ZodError");
  fs.appendFileSync(log, `${JSON.stringify({ task: parsed.data })}\\n`);
}

module.exports = { handlers: payloads, payloads, processor };
"""


class BullMQ(System):
    name = "bullmq"
    changes = tuple(each for each in CHANGES if each != "insert-optional")
    options = {  # noqa: RUF012
        "release": (5, 6),
        "attempts": (1, 1, 3),
        "own_errors": (False, True),
        "remove_on_fail": (False, True),
    }

    def write(self, release):
        payloads = {"resize": [Field("width", "number")]}
        if release.change != "remove-handler":
            name = "billing.order" if release.change == "move-handler" else "order"
            payloads[name] = order_fields(release.change)
        if release.change == "add-handler":
            payloads["refund"] = [Field("cents", "number")]
        types = ", ".join(f'"{name}": {_zod(fields)}' for name, fields in payloads.items())
        settings = json.dumps({"log": str(release.log), "ownErrors": self.settings["own_errors"]})
        source = _JOBS.replace("PAYLOADS", types).replace("SETTINGS", settings)
        (release.folder / "jobs.js").write_text(source)
        shutil.copy(ROOT / "examples" / "zod" / "schemas.js", release.folder)
        subprocess.run([node(), "schemas.js"], cwd=release.folder, env=environment(), check=True)

    @property
    def _deletes_failures(self):
        return self.deletes and self.settings["remove_on_fail"]

    @contextmanager
    def _native(self):
        native = Native(self.url, "bull", self.settings["release"])
        try:
            yield native
        finally:
            native("close")

    def enqueue(self, release, jobs):
        options = {"removeOnComplete": self.deletes, "removeOnFail": self._deletes_failures}
        options |= {"attempts": self.settings["attempts"], "backoff": 600_000}
        with self._native() as native:
            for name, payload in jobs:
                payloads = [json.dumps(payload)]
                native("add", queue="default", name=name, payloads=payloads, options=options)

    @contextmanager
    def worker(self, release, *, is_last=False):
        module, log = str(release.folder / "jobs.js"), str(release.folder / "worker.log")
        with self._native() as native:
            native("start", queue="default", module=module, log=log)
            yield

    def is_busy(self):
        with redis.Redis.from_url(self.url) as client:
            return client.exists("bull:default:wait", "bull:default:active")

    @property
    def shows_traffic(self):
        """The queue's events have the name of a job that is gone, but not its payload."""
        return not self.deletes or self.deploy.drops_a_name

    @property
    def hides_failures(self):
        is_gone = self._deletes_failures and self.settings["attempts"] == 1
        if is_gone and self.settings["own_errors"] and not self.deploy.drops_a_name:
            return rules.PLAIN_ERROR
        return None


def _zod(fields):
    members = [
        f"{each.name}: {_TYPES[each.type]}{'' if each.is_required else '.optional()'}"
        for each in fields
    ]
    return f"z.object({{ {', '.join(members)} }})"

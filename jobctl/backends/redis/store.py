"""The base class of every Store on Redis."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from os import fsencode

from jobctl.backends.base_store import BaseStore
from jobctl.backends.gaps import Gap, KeySearch
from jobctl.backends.redis.doctor import examine_server, may_evict, memory_in_use
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.redis.receipts import RedisReceipts
from jobctl.backends.redis.server import RedisServer
from jobctl.backends.redis.shared_journal import RedisSharedJournal, is_journal_key
from jobctl.backends.redis.unknown_keys import list_keys, search_keys
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.backends.redis.writes import write
from jobctl.backends.store import Finding, Memory, Preview, Traits
from jobctl.errors import StoreError, WriteRefused
from jobctl.formats.guard_records import NEARLY_FULL
from jobctl.model import Action, Edit, Job, Losses, SkipReason


class RedisStore(BaseStore):
    """An adapter supplies `jobs`, `plan_writes` and `dump`, and may add gaps and findings."""

    redis_guard_records: RedisGuardRecords | None = None  # where the system has a guard
    lua_steps = ""  # the functions that the checks of this system's writes call
    jobs_expire = False  # the key of an unfinished job may have an expiry

    def __init__(
        self, server: RedisServer, traits: Traits, key: bytes, requeue_commands: Sequence[str]
    ) -> None:
        """`doctor` asks if this user may run `requeue_commands` on `key`, one of the queue's."""
        self.server, self.address, self.traits = server, server.address, traits
        self._key, self._requeue_commands = key, requeue_commands
        namespace = fsencode(traits.namespace)
        # Some systems put a colon after the namespace, and some take it as the whole prefix.
        prefix = namespace + b":" if key.startswith(namespace + b":") else namespace
        self.receipts = RedisReceipts(server, prefix, key)
        self.shared_journal = RedisSharedJournal(server, prefix, key)
        if self.redis_guard_records:
            self.guard_records = self.redis_guard_records

    def now(self) -> datetime:
        return self.server.now()

    def renew(self) -> None:
        super().renew()
        self.server.keyspace.forget()

    def dropped(self, since: datetime) -> Losses:
        return Losses(self.redis_guard_records.dropped(since) if self.redis_guard_records else ())

    def memory(self) -> Memory:
        evicts = may_evict(self.server, self._key, jobs_expire=self.jobs_expire)
        is_guarded = self.redis_guard_records and self.redis_guard_records.last_worker()
        if is_guarded and (share := memory_in_use(self.server, self._key)) > NEARLY_FULL:
            shortage = (
                f"Redis uses {share:.0%} of its maxmemory, so guards cannot keep refused jobs"
            )
            return Memory(evicts, shortage)
        return Memory(evicts)

    def store_gaps(self) -> list[Gap]:
        return self.server.replica_gaps()

    def examine(self) -> list[Finding]:
        refusal = self.traits.refuses_writes
        findings = examine_server(self.server, self._key, self._requeue_commands, refusal)
        return findings + list_keys(self._foreign_keys())

    def unknown_keys(self) -> Iterable[bytes]:
        """Return the keys under the system's own prefix that are of no kind which it knows.

        Before a drain says yes, those that could hold jobs are searched for the name.
        """
        return ()

    def _foreign_keys(self) -> Iterable[bytes]:
        """Return the unknown keys but for the shared journal's, which name jobs that are gone."""
        return (key for key in self.unknown_keys() if not is_journal_key(key))

    def search_unknown_keys(self, names: frozenset[str]) -> KeySearch:
        return search_keys(self.server, self._foreign_keys(), names)

    def plan_writes(self, jobs: Sequence[Job], edit: Edit, *, is_preview: bool) -> WritePlan:
        """Decide each job's write or skip, by reading only.

        Where `is_preview` is false, leave out the reads that serve only the notes.
        """
        raise NotImplementedError

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        plan = self.plan_writes(jobs, edit, is_preview=True)
        if edit.to is Action.RESTORE:
            plan.skip_present(self.server)
        return Preview(plan.skips, plan.notes)

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        scripts_before = self.server.scripts_run
        try:
            return self.write_jobs(jobs, edit)
        except WriteRefused as error:
            if self.server.scripts_run == scripts_before:
                raise
            # An earlier script of this batch has run, so part of the change may be made.
            raise StoreError(str(error)) from None

    def write_jobs(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        """Run the planned writes. Extend this to do something before or after them."""
        plan = self.plan_writes(jobs, edit, is_preview=False)
        skipped = {job_id: skip.reason for job_id, skip in plan.skips.items()}
        return skipped | write(self.server, self._key, plan.writes, self.lua_steps)


def prefix_spellings(prefix: str) -> tuple[str, str]:
    """Return a key prefix as typed and without its final colon, since people type both."""
    return prefix, prefix.removesuffix(":")

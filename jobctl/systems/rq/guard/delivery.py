"""One delivery of a job: it is admitted and runs, or it is refused.

Do not rename this file, `_refuse` or `_refuse_unroutable`. Every release of jobctl recognises a
refusal by those names in a stored traceback (see failures.py).
"""

import pickle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

from rq.exceptions import DeserializationError
from rq.job import UNEVALUATED, Job
from rq.timeouts import BaseTimeoutException

from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.admission import CORRUPT, Gate, Refusal, corrupt_because, log
from jobctl.guards.redis_stats import GuardStats
from jobctl.guards.signature_errors import did_not_bind
from jobctl.model import Verdict
from jobctl.registry.failures import FutureVersion, Undecodable
from jobctl.systems.rq.guard.counting import Dequeue, dequeue_of
from jobctl.systems.rq.guard.jobs import (
    call_of,
    contract_name_of,
    execute_overrides,
    signature_of,
    stamp_of,
    version_of_job,
)

# The same code and the same bytes raise these again. An import or an unpickling may also reach
# for a database, and what it raises then may pass.
_PERMANENT_ERRORS = (
    *(ImportError, SyntaxError, NameError, AttributeError, TypeError, ValueError),
    *(LookupError, ArithmeticError, EOFError, pickle.PickleError),
)

current: ContextVar["Delivery | None"] = ContextVar("jobctl_rq_delivery", default=None)


class Refused(BaseException):
    """Raised to the worker for a job that the guard refuses.

    It is not an Exception, so that a job class that handles those lets it through.
    """

    def __init__(self, refusal: Refusal, delay: float | None) -> None:
        """`delay` is the seconds to put the job off, or None to quarantine it."""
        super().__init__(f"{refusal.reason}: {refusal.error}")
        self.refusal, self.delay = refusal, delay


class Delivery:
    """A context manager around all that a worker does with a job, its callbacks too."""

    def __init__(
        self,
        job: Job,
        gate: Gate,
        stats: Callable[[], GuardStats],
        count: Callable[[Dequeue], None],
    ) -> None:
        """`stats` is called only for a job that is refused."""
        self.job, self._gate, self._stats, self._count = job, gate, stats, count
        self.is_admitted = self._is_counted = False
        self.refused: Refused | None = None
        self._name: str | None = None  # as it is stored
        self._ending = ExitStack()

    def __enter__(self) -> None:
        self._ending.callback(current.reset, current.set(self))
        # RQ calls this within the job's timeout, and within what its worker and job class set up.
        vars(self.job)["_execute"] = self._admit_and_execute

    def __exit__(self, *_: object) -> None:
        vars(self.job).pop("_execute", None)
        self._ending.close()
        if self.job._func_name is not UNEVALUATED:  # RQ has unpacked it, so it may have run
            self.count()

    def count(self) -> None:
        """Count the job, unless that has been done."""
        if not self._is_counted and (dequeue := dequeue_of(self.job)):
            self._name, self._is_counted = dequeue.name, True
            self._count(dequeue)

    def refuse_unreadable(self, error: DeserializationError) -> NoReturn:
        """Refuse a job that RQ cannot unpack."""
        detail = f"{CORRUPT.error}: {type(error.__cause__).__name__}"
        self._refuse(corrupt_because(error)._replace(error=detail), error)

    def _admit_and_execute(self) -> Any:
        """Validate and upcast the job, then run it. This replaces the job's `_execute`."""
        self.count()  # in case a subclass has replaced `prepare_job_execution`
        job = self.job
        name, call, version = contract_name_of(job, self._gate), call_of(job), version_of_job(job)
        handler, missing = self._find_handler(name)
        # A job class with an `_execute` of its own may not need `func`.
        if missing and not execute_overrides(type(job)):
            self._refuse_unroutable(missing)
        signature = signature_of(type(job), handler)
        admitted = self._gate.admit(name, call, version, signature)
        if isinstance(admitted, Refusal):
            kind = FutureVersion if admitted.reason is Verdict.FUTURE_VERSION else Undecodable
            self._refuse(admitted, kind(admitted.error))
        if admitted is not call:
            # Not through the setters, which would have a retry store these as the payload.
            job._args, job._kwargs = tuple(admitted.args), dict(admitted.kwargs)
        # A job class that tries again by itself must not have these upcast once more.
        del vars(job)["_execute"]
        self.is_admitted = True
        self._ending.enter_context(self._gate.running(name, admitted, version, signature))
        stamp = stamp_of(job)
        try:
            return job._execute()
        except Exception as error:
            if missing and repr(error) == repr(missing):
                self._refuse_unroutable(error)
            # Behind a decorator or a job class, only the call shows whether the arguments bind.
            if did_not_bind(handler, error) and (
                mismatch := self._gate.signature_mismatch(admitted, signature)
            ):
                self._refuse(mismatch, error)
            raise
        finally:
            self._restore_stamp(stamp)

    def _find_handler(self, name: str) -> tuple[object, Exception | None]:
        """Return the handler, or why there is none. An alias falls back on its main name's."""
        try:
            return self.job.func, None
        except Exception as error:
            missing = error
        if isinstance(missing, _PERMANENT_ERRORS) and (main := self._gate.main_name(name)) != name:
            stored = self.job._func_name
            # In memory only, as with the arguments. A method can only become another of its class.
            owner = "" if self.job.instance is None else f"{name.rpartition('.')[0]}."
            self.job._func_name = main.removeprefix(owner)
            try:
                return self.job.func, None
            except Exception as error:
                self.job._func_name, missing = stored, error
        return None, missing

    def _refuse_unroutable(self, error: Exception) -> NoReturn:
        """Refuse a job that has no handler."""
        self._refuse(Refusal(Verdict.NO_HANDLER, f"{type(error).__name__}: {error}"), error)

    def _refuse(self, refusal: Refusal, error: Exception) -> NoReturn:
        """Raise Refused, or else `error`, with which the job fails as any other does.

        It is `error` if a retry may succeed, or if Redis is nearly full. The store then tells the
        refusal by this method's frame in the traceback, and by that of `_refuse_unroutable`.
        """
        job = self.job
        cause = error.__cause__ if isinstance(error, DeserializationError) else error
        may_pass = not isinstance(cause, (*_PERMANENT_ERRORS, Undecodable, FutureVersion))
        if isinstance(cause, BaseTimeoutException) or (may_pass and job.should_retry):
            raise error
        stats = self._stats()
        delay = stats.delay(job.id, refusal)
        if delay is None and stats.is_nearly_full():
            log.error("Redis is nearly full, so job %s fails and is not quarantined.", job.id)
            if not job.should_retry:
                stats.dropped(self._name)
            raise error
        vars(job)["_failure_callback"] = None  # in memory only
        self.refused = Refused(refusal, delay)
        raise self.refused from error

    def _restore_stamp(self, stamp: object) -> None:
        """Put the version stamp back if the handler has replaced its job's meta.

        The next run would otherwise take the job for version 1.
        """
        if stamp is not None and stamp_of(self.job) is None:
            with suppress(Exception):
                self.job.meta = {**self.job.meta, VERSION_HEADER: stamp}
                self.job.save_meta()  # type: ignore[no-untyped-call]

import functools
import subprocess
import sys
from copy import deepcopy

import pydantic
import pytest

import jobctl
from jobctl.common.supported_releases import Library
from jobctl.errors import StoreError, UsageError
from jobctl.formats.guard_records import FailureRecord
from jobctl.guards.admission import Gate, Refusal, version_in
from jobctl.guards.startup_checks import PrivateNames, check_support
from jobctl.model import Call, State
from jobctl.registry.signatures import Signature

registry = jobctl.Registry()


@registry.payload("mail", version=2, aliases=["post"])
class Mail(pydantic.BaseModel):
    to: str
    locale: str = "en"


@registry.upcaster("mail", 1)
def _(old):
    if old.get("address") == "down@secret":
        raise ConnectionError("down@secret")
    return {"to": old.pop("address")}


def mail(to, locale):
    pass


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session=1, **kwargs)

    return wrapper


def admit(kwargs, header=None, *, args=(), name="mail", handler=mail, gate=None):
    call = Call(args, kwargs)
    before = deepcopy(call)
    admitted = (gate or Gate(registry)).admit(
        name, call, version_in(call, header), Signature.of(handler)
    )
    assert call == before
    return admitted


@pytest.mark.parametrize(
    ("kwargs", "header", "expected"),
    [
        ({"to": "a", "locale": "fr"}, 2, {"to": "a", "locale": "fr"}),
        ({"to": "a", "extra": 1}, "2", {"to": "a", "locale": "en"}),
        ({"to": "a", "_v": 2}, None, {"to": "a", "locale": "en"}),
        ({"address": "a"}, None, {"to": "a", "locale": "en"}),
    ],
)
def test_the_handler_gets_the_current_payload(kwargs, header, expected):
    assert admit(kwargs, header) == Call((), expected)


@pytest.mark.parametrize(
    ("kwargs", "header", "reason", "may_pass"),
    [
        ({"to": ["secret"], "locale": "en"}, 2, "undecodable", False),
        ({"to": "secret"}, 1, "undecodable", False),
        ({"to": "secret"}, "two", "undecodable", False),
        ({"to": "secret"}, 3, "future-version", True),
        ({"address": "down@secret"}, 1, "undecodable", True),
    ],
)
def test_a_refusal_names_no_value(kwargs, header, reason, may_pass):
    refusal = admit(kwargs, header)

    assert (refusal.reason, refusal.may_pass) == (reason, may_pass)
    assert "secret" not in refusal.error


def test_a_job_is_put_off_for_an_hour_at_most():
    future, bad = admit({}, 3), admit({}, 2)

    assert [future.delay(waited) for waited in (0, 40, 3599, 3600)] == [1, 10, 60, None]
    assert bad.delay(0) is None


def test_without_a_contract_the_arguments_must_bind():
    good = {"to": "a", "locale": "b"}

    assert admit(good, name="other") == Call((), good)
    assert admit({"address": "a"}, name="other").reason == "undecodable"
    # A newer release has given the name its first contract.
    assert admit(good, 2, name="other").reason == "future-version"


def test_with_no_registry_the_arguments_are_left_alone():
    stamped, bare = {"to": "a", "locale": "b", "_v": 2}, Gate(None)

    assert admit(stamped, gate=bare, handler=lambda to, **rest: None) == Call((), stamped)
    # The bare worker would fail on it too.
    assert admit(stamped, gate=bare).error == "handler takes no argument '_v'"


def test_a_handler_that_reads_the_version_itself_keeps_it():
    assert admit({"_v": 3}, name="other", handler=lambda _v: None) == Call((), {"_v": 3})
    whole = admit({}, args=({"_v": 3},), name="other", handler=lambda payload: None)
    assert whole.args == ({"_v": 3},)


def test_a_decorator_may_supply_an_argument():
    handler = with_session(lambda to, locale, session: None)

    assert admit({"address": "a"}, handler=handler) == Call((), {"to": "a", "locale": "en"})
    assert not isinstance(admit({"to": "a"}, name="other", handler=handler), Refusal)


def test_enqueue_validates_and_keeps_a_stated_version():
    stamp = functools.partial(Gate(registry).stamp, signature=Signature.of(mail))

    assert stamp("mail", Call(("a",), {})) == 2
    assert stamp("mail", Call((), {"address": "a"}), header=1) == 1
    assert stamp("mail", Call((), {"address": "a", "_v": 1})) == 1
    assert stamp("other", Call((), {})) is None
    for header in (None, 2, "two"):
        with pytest.raises(jobctl.Undecodable, match="'mail' was not enqueued"):
            stamp("mail", Call((), {"to": 1}), header=header)


def test_a_call_that_has_passed_its_decorator_must_fit():
    signature = Signature.of(with_session(lambda to, session: None))
    signature_mismatch = functools.partial(Gate().signature_mismatch, signature=signature)

    assert signature_mismatch(Call((), {"to": "a", "session": 1})) is None
    assert (
        signature_mismatch(Call((), {"session": 1})).error
        == "handler needs the missing argument 'to'"
    )


def test_an_alias_has_a_main_name():
    gate = Gate(registry)

    assert [gate.main_name(each) for each in ("post", "mail", "x")] == ["mail", "mail", "x"]


def test_wrong_set_up_is_loud():
    with pytest.raises(UsageError, match=r"jobctl\.Registry"):
        Gate("app:registry")


LIBRARY = Library("Queue", oldest=(1, 0), oldest_for_guard=(1, 5), newest_tested=(2, 3))
PRESENT = [PrivateNames("Queue", "json:JSONDecoder", ("decode",))]


@pytest.mark.parametrize("owner", [lambda: "text", "json", "json:Moved", "moved.module"])
def test_a_missing_private_name_is_refused_and_on_a_newer_major_only_logged(owner, caplog):
    private = [*PRESENT, PrivateNames("Queue", owner, ("_gone",))]

    with pytest.raises(UsageError, match="Queue lacks _gone, which"):
        check_support(LIBRARY, "2.4.0", private)

    assert not check_support(LIBRARY, "3.0.0", private).has_private_names
    assert [each.levelname for each in caplog.records] == ["ERROR"]


def test_a_worker_runs_from_the_guards_oldest_release_up_to_the_next_major():
    for version in ("1.5.0", "2.3.9", "2.10rc1"):
        check_support(LIBRARY, version, PRESENT).require_for_worker()
    with pytest.raises(UsageError, match=r"Queue 1\.5 and later, and this is Queue 1\.4\.9"):
        check_support(LIBRARY, "1.4.9", PRESENT)
    newer = check_support(LIBRARY, "3.0.0a1", PRESENT)
    with pytest.raises(UsageError, match=r"up to 2\.x, and this is Queue 3\.0\.0a1"):
        newer.require_for_worker()


def test_a_record_survives_any_text_and_a_newer_one_is_refused():
    failure_record = FailureRecord.load(
        FailureRecord.dead(ValueError("a\0b\ud800" + "x" * 10**6)).dump()
    )

    assert (failure_record.state, failure_record.reason) == (State.DEAD, "exhausted")
    assert failure_record.error.startswith("ValueError: a\\x00b\\ud800x")
    assert len(failure_record.dump()) < 40_000
    for damaged in (None, b"{", b"[]", b'{"format": 1}', b'{"format": "1"}'):
        assert FailureRecord.load(damaged) is None
    with pytest.raises(StoreError, match="Upgrade jobctl"):
        FailureRecord.load(b'{"format": 2}')


def test_guards_import_nothing_of_the_command():
    source = (
        "import sys, jobctl.guards.dramatiq, jobctl.guards.procrastinate, jobctl.guards.rq\n"
        "import celery, jobctl.guards.celery\n"
        "jobctl.guards.celery.install(celery.Celery(broker='memory://'))\n"
        "print(sorted({'typer', 'rich', 'sqlalchemy', 'jobctl.backends'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "[]"

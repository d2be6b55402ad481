"""Masks, look-alikes and the values that people type."""

from datetime import UTC, datetime, timedelta

import pytest

from jobctl.errors import UsageError
from jobctl.model import Call, Job, State
from jobctl.operations.causes import explain
from jobctl.operations.lookalikes import lookalikes
from jobctl.values import duration, moment


def explained(error, payload=b"{}", name="app.send_v2"):
    job = Job("1", name, 1, None, State.DEAD, "dead", payload, error=error)
    explain(job)
    return job


@pytest.mark.parametrize(
    ("error", "masked"),
    [
        ("order 1041 can't be found", "order <n> can't be found"),
        ("no user 3f2b8c1e-aaaa-4bbb-8ccc-123456789abc", "no user <id>"),
        ("S3Error: cus_9Xa at 2026-01-02T03:04:05", "S3Error: <id> at <id>"),
        ("to a.b+c@example.com via 10.0.0.7:25", "to <address> via <address>"),
        ("GET https://x.test/a?token=abc failed", "GET <address> failed"),
        ("KeyError: 'alice'", "KeyError: <value>"),
        ("bad row {'name': 'alice'}", "bad row <value>"),
        ("Key (email)=(alice) already exists", "Key (email)=<value> already exists"),
        ("[input_value=alice smith, input_type=str]", "[input_value=<value>, input_type=<value>]"),
        ('an unclosed "alice smith', "an unclosed <value>"),
        ("send_v2() got an unexpected keyword argument 'to'",) * 2,
        ("missing <n> required positional arguments: 'a' and 'b'",) * 2,
        ("'NoneType' object has no attribute 'name'",) * 2,
    ],
)
def test_values_are_masked_and_field_names_are_not(error, masked):
    assert explained(error).masked_error == masked


def test_a_payload_value_is_masked_even_where_it_reads_as_prose():
    alice = explained("user alice not found", b'{"user": {"names": ["alice", "use"]}}')
    bob = explained("user bob not found", b'{"user": "bob"}')

    assert alice.masked_error == "user <value> not found"
    assert alice.cause == bob.cause
    assert alice.cause != explained("user bob not found", b'{"user": "bob"}', "other").cause


@pytest.mark.parametrize(
    ("value", "error", "masked"),
    [
        (b"sk_live_abcXYZ", "bad token sk_live_abcXYZ", "bad token <value>"),
        ({"alice": 5}, "no account for alice", "no account for <value>"),
        ("Alice Wonder", "ALICE / Wonder is unknown", "<value> / <value> is unknown"),
        ("Maria tested positive in May", "bad: Maria tested", "bad: <value> <value>"),
    ],
)
def test_a_value_is_masked_in_any_form(value, error, masked):
    assert explained(error, Call((), {"field": value})).masked_error == masked


def test_prose_in_a_payload_does_not_split_a_cause():
    one, other = (
        explained("delivery failed", Call((), {"subject": text})) for text in ("It failed", "Hi")
    )

    assert one.cause == other.cause


def test_a_pattern_or_a_module_is_a_lookalike():
    for typed in ("app.tasks.*", "app.tasks", "*"):
        assert lookalikes(typed, ["app.tasks.send"]) == ["app.tasks.send"]
    assert not lookalikes("send", ["send.v2", "send:2"])


def test_a_cause_is_the_same_in_every_release():
    assert explained("order 1 not found").cause == "49c5c96b"


@pytest.mark.parametrize(
    ("other", "alike"),
    [
        *((name, True) for name in ("Send_Email", "send-emial", "app.tasks.send_email")),
        *((name, True) for name in ("SendEmail", "mail:send-email", "send-emails")),
        *((name, False) for name in ("send-email-v2", "send_email.v3", "SendEmailV2")),
        *((name, False) for name in ("send-sms", "resize", "app.tasks.resize")),
    ],
)
def test_lookalikes(other, alike):
    assert bool(lookalikes("send-email", [other])) is alike
    assert bool(lookalikes(other, ["send-email"])) is alike


def test_a_shared_module_does_not_make_names_alike():
    assert not lookalikes("shop.billing.tasks.charge", ["shop.billing.tasks.refund"])


@pytest.mark.parametrize("text", ["90", "90s", "1m30s", " 1M 30S ", "1.5 minutes", 90])
def test_durations(text):
    assert duration(text, "--wait") == timedelta(seconds=90)


@pytest.mark.parametrize("text", ["", "soon", "-5m", "1:30", "nan", "inf", "9999999d", True])
def test_bad_durations(text):
    with pytest.raises(UsageError, match="--wait"):
        duration(text, "--wait")


@pytest.mark.parametrize(
    "text",
    [
        "2026-01-02T13:00:00Z",
        "2026-01-02 14:00+01:00",
        "2 Jan 2026 1pm UTC",
        "2026/01/02 13:00 GMT",
    ],
)
def test_times(text):
    assert moment(text, "--since") == datetime(2026, 1, 2, 13, tzinfo=UTC)


def test_a_duration_is_a_time_ago():
    assert abs(datetime.now(UTC) - moment("2H ago", "--since") - timedelta(hours=2)).seconds < 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("01/02/2026", "day or month"),
        ("2026-01-02 09:00 CST", "not a time"),
        ("5", "not a time"),
        ("3M", "minutes or months"),
    ],
)
def test_an_ambiguous_time_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        moment(text, "--since")

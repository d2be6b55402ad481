"""Masks and look-alikes."""

import pytest

from jobctl.model import Call, Job, Opaque, State, Unreadable, Verdict
from jobctl.operations.causes import error_type, explain
from jobctl.operations.typo_suggestions import lookalikes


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
        ("secretpassphrase", "got secretpassph...", "got <value>..."),
        ({"alice": 5}, "no account for alice", "no account for <value>"),
        ("Alice Wonder", "ALICE / Wonder is unknown", "<value> / <value> is unknown"),
        ("Maria tested positive in May", "bad: Maria tested", "bad: <value> <value>"),
    ],
)
def test_a_value_is_masked_in_any_form(value, error, masked):
    assert explained(error, Call((), {"field": value})).masked_error == masked


@pytest.mark.parametrize(
    ("value", "quoted"),
    [
        *((value, value) for value in ("王伟", "Li", "X", "Ян", "김", "🙂", "nd")),
        *((value, value.upper()) for value in ("bob", "Li Wei", "Weiß", "Iş\u0131k", "ян")),
        ("José", "JOSE"),
        ("Zoë", "Zoe\u0308"),
        ("Li Wei", "li-wei"),
        ("José", r"Jos\xe9"),
        ("José", r"Jos\u00e9"),
        ("José", r"Jos\xc3\xa9"),
        ("Zoë Li", "Zo%C3%AB+Li"),
        ("Zoë", "Zo&euml;"),
        ("Al O'Day", "Al O&#x27;Day"),
        ("Al\nLi", r"Al\nLi"),
        ("쫾", r"\ucafe"),
    ],
)
def test_a_short_or_respelled_value_is_masked_and_shares_its_cause(value, quoted):
    job = explained(f"LookupError: user {quoted} is unknown", Call((value,), {}))
    usual = explained("LookupError: user alice is unknown", Call(("alice",), {}))

    assert job.masked_error == "LookupError: user <value> is unknown"
    assert job.cause == usual.cause


@pytest.mark.parametrize(
    ("value", "error", "masked"),
    [
        ("王伟", "用户王伟不存在", "用户<value>不存在"),
        ("王小明", "用户王小明不存在", "用户<value>不存在"),
        ("收件人王伟", "用户王伟不存在", "用户<value>不存在"),
        ("Bob Smith", "BOB is ill", "<value> is ill"),
        ("José García", r"Jos\xe9 is ill", "<value> is ill"),
        ("NO", "cannot ship to NO", "cannot ship to <value>"),
        ("li", "li has li@corp.example", "<value> has <address>"),
        ("db", "django.db.DataError: db is full", "django.db.DataError: <value> is full"),
        ("Your key", "bad key: opensesame", "bad key: <value>"),
        ("id", "order 7a is in the middle", "order <id> is in the middle"),
    ],
)
def test_a_short_value_is_masked_and_the_rest_is_as_it_was(value, error, masked):
    assert explained(error, Call((value,), {})).masked_error == masked


@pytest.mark.parametrize(
    ("error", "value"),
    [
        ("no such user", "no"),
        ("user not found", "NOT_FOUND"),
        ("user ALICE is unknown", "alice"),
        ("user '王伟' is unknown", "王伟"),
        ("order 7 is unknown", "7"),
        ("field qs is missing", {"qs": 1}),
        ("the row is locked", "front row seats"),
    ],
)
def test_a_cause_that_showed_no_value_does_not_depend_on_the_payload(error, value):
    assert explained(error, Call((value,), {})).cause == explained(error).cause


def test_prose_in_a_payload_does_not_split_a_cause():
    one, other = (
        explained("delivery failed", Call((), {"subject": text})) for text in ("It failed", "Hi")
    )

    assert one.cause == other.cause


@pytest.mark.parametrize(
    ("error", "masked"),
    [
        ("AuthError: Bearer sk_live_AbCdEfGhIjKl refused", "AuthError: Bearer <value> refused"),
        ("sent Authorization: Basic dXNlcjpwYXNz", "sent Authorization: Basic <value>"),
        ("bearer token opensesame, again", "bearer token <value>, again"),
        ("X-Api-Key: opensesame was refused", "X-Api-Key: <value> was refused"),
        ("wrong password: opensesame", "wrong password: <value>"),
        ("Invalid API Key provided: sk_test_****wxyz", "Invalid API Key provided: <value>"),
        ("ghp_abcdefghijkl has expired.", "<value> has expired."),
        ("bad eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.abcdef", "bad <value>"),
        ("signed with wJalrXUtnFEMI/K7MDENG/bPxRfiCY", "signed with <value>"),
        ("tried qwhdkeuzmxbvplaosnrtyq twice", "tried <value> twice"),
        ("a " * 97 + "sk_live_abcdefgh", "a " * 97 + "…"),
        ("smtplib.SMTPServerDisconnected: Connection unexpectedly closed",) * 2,
        ("the token has expired in getCustomerById (MultiValueDictKeyError)",) * 2,
    ],
)
def test_a_secret_that_is_in_no_payload_is_masked(error, masked):
    assert explained(error).masked_error == masked


@pytest.mark.parametrize(
    "payload",
    [
        Call((Opaque("shop.Patient"),), {}, has_opaque=True),
        Call((), {"rows": ["alice", *range(6000)]}),
        Unreadable(Verdict.UNCHECKED, "payload is encrypted"),
        b"\x81\xa4name\xa5alice",
    ],
)
def test_only_the_type_is_left_where_the_payload_cannot_be_read_to_mask_by(payload):
    assert explained("ValueError: alice is ill", payload).masked_error == "ValueError"
    assert explained("alice is ill", payload).masked_error is None


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("KeyError('alice')", "KeyError"),
        ("shop.models.Order.DoesNotExist: alice", "shop.models.Order.DoesNotExist"),
        ("shop.Declined", "shop.Declined"),
        ("CardDeclined: alice", "CardDeclined"),
        ("Exception: alice", "Exception"),
        ("System.IO.IOException alice", "System.IO.IOException"),
        *((text, None) for text in ("Alice: ill", "alice.smith: ill", "AbCdEfGh: bad", "", None)),
    ],
)
def test_the_type_of_an_error_is_never_a_value(error, kind):
    assert error_type(error) == kind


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

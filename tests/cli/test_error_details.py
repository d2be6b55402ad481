"""Causes keep what tells one failure from another, and still show no value."""

import json
import subprocess
import traceback
from pathlib import Path

import pydantic
import pytest

from jobctl.model import Call, Opaque
from jobctl.operations.causes import error_type
from tests.cli.test_words import explained

ZOD = Path(__file__).parents[2] / ".tools/bullmq/node_modules/zod"
PARSE_WITH_ZOD = """
const { z } = require(process.argv[1]);
const schema = z.object({
  to: z.string().email(),
  cents: z.number().min(1),
  plan: z.enum(["free", "paid"]).optional(),
  items: z.array(z.object({ sku: z.string(), colour: z.string() })).optional(),
  scores: z.record(z.string(), z.number()).optional(),
});
const errors = JSON.parse(process.argv[2]).map((data) => schema.safeParse(data).error.message);
console.log(JSON.stringify(errors));
"""
VALID, ITEM = {"to": "a@example.com", "cents": 5}, {"sku": "a", "colour": "red"}
# What a list shows, and payloads that must share that cause.
ZOD_CASES = {
    "[to: invalid_type (missing)]": [{"cents": 5}, {"cents": 700}],
    "[to: invalid_type]": [VALID | {"to": 1}, VALID | {"to": 2}],
    "[cents: too_small]": [VALID | {"cents": 0}, VALID | {"cents": -30}],
    "[items.*.sku: invalid_type]": [
        VALID | {"items": [ITEM | {"sku": 1}]},
        VALID | {"items": [ITEM, ITEM | {"sku": 2}]},
    ],
    "[items.*.colour: invalid_type (missing)]": [VALID | {"items": [{"sku": "a"}] * 40}],
    "[scores.*: invalid_type]": [VALID | {"scores": {who: "x"}} for who in ("alice", "b@c.de")],
    "[cents: invalid_type (missing), to: invalid_type (missing)]": [{}],
}


@pytest.mark.skipif(not ZOD.exists(), reason="scripts/setup installs zod")
@pytest.mark.parametrize("release", ["v3", "v4"])
def test_zod_errors_are_told_apart_by_field_and_code(release):
    cases = [(shown, each) for shown, payloads in ZOD_CASES.items() for each in payloads]
    payloads = [payload for _, payload in cases] + [VALID | {"plan": "platinum"}]
    words = ["node", "-e", PARSE_WITH_ZOD, str(ZOD / release), json.dumps(payloads)]
    errors = json.loads(subprocess.check_output(words))

    *jobs, enum = map(explained, errors, map(json.dumps, payloads))

    assert [job.masked_error for job in jobs] == [shown for shown, _ in cases]
    assert len({job.cause for job in jobs}) == len(ZOD_CASES)
    assert enum.masked_error in ("[plan: invalid_value]", "[plan: invalid_enum_value]")


class Customer(pydantic.BaseModel):
    email: str = ""
    phone: str = ""


class Order(pydantic.BaseModel):
    to: str
    line1: str = ""
    line2: str = ""
    customer: Customer = Customer()
    scores: dict[str, int] = {}


def refused(payload):
    with pytest.raises(pydantic.ValidationError) as caught:
        Order(**payload)
    return explained("".join(traceback.format_exception_only(caught.value)), json.dumps(payload))


def test_pydantic_errors_are_told_apart_by_every_field():
    payloads = [
        *({"to": "x", key: 1} for key in ("line1", "line2")),
        *({"to": "x", "customer": {key: 1}} for key in ("email", "phone")),
        *({key: 1} for key in ("line1", "line2")),
    ]
    assert len({refused(payload).cause for payload in payloads}) == len(payloads)

    alice, bob = (refused({"scores": {who: None}}) for who in ("alice", "bob"))
    assert alice.cause == bob.cause
    assert alice.masked_error.endswith("[scores.*: int_type]")
    assert "alice" not in alice.masked_error


ELIXIR = "Oban.PerformError: Shop.Charge failed with "
CUSTOMER = '{"customer": {"email": 1, "phone": 2}, "by": {"alice": 1}, "plan": "gold"}'


@pytest.mark.parametrize(
    ("template", "one", "other", "detail"),
    [
        ("Request failed with status code @", "400", "429", "status 400"),
        ("upstream returned HTTP @", "503", "400", "status 503"),
        ("Error code: @ - {'error': {'message': 'alice'}}", "429", "400", "status 429"),
        ("Server error '@' for url 'https://a.test'", "502 Bad Gateway", "410 Gone", "status 502"),
        ('stripe: {"status":@,"message":"alice"}', "402", "500", "status 402"),
        ("reqwest::Error { kind: Status(@), url: alice }", "429", "503", "status 429"),
        (ELIXIR + "{:error, @}", ":timeout", ":card_declined", ":timeout"),
        (ELIXIR + '{:error, {@, "alice"}}', ":no_user", ":locked", ":no_user"),
        (ELIXIR + "{:error, {:http_error, @}}", "503", "400", "status 503, :http_error"),
        (
            ELIXIR + "{:error, %Mint.TransportError{reason: @}}",
            *(":closed", ":nxdomain", "%Mint.TransportError, :closed"),
        ),
        ("failed: {'code': '@', 'user': 'alice'}", "card_declined", "bad_card", "card_declined"),
        ("Os { code: 1, kind: @, message: alice }", "TimedOut", "BrokenPipe", "TimedOut"),
        ('invalid type: string "alice", expected @ at line 1 column 9', "u64", "f32", "u64"),
        ("missing field `@` at line 1 column 2", "line1", "line2", "line1"),
        ('json: unknown field "@"', "zip", "city", "zip"),
        (
            "json: cannot unmarshal number into Go struct field Args.customer.@ of type string",
            *("email", "phone", "customer.email"),
        ),
        (
            "Key: 'A.Nick' Error:Field validation for 'Nick' failed on the '@' tag",
            *("required", "min", "Nick: required"),
        ),
        (
            "The JSON value could not be converted to System.String. Path: $.customer.@ | "
            "LineNumber: 0 | BytePositionInLine: 22.",
            *("email", "phone", "customer.email"),
        ),
        ("Cannot read properties of undefined (reading '@')", "plan", "userId", "plan"),
    ],
)
def test_a_code_or_a_field_tells_causes_apart(template, one, other, detail):
    job, other_job = (explained(template.replace("@", each), CUSTOMER) for each in (one, other))

    assert job.masked_error.endswith(f" [{detail}]")
    assert "alice" not in job.masked_error
    assert job.cause != other_job.cause


@pytest.mark.parametrize(
    ("template", "one", "other"),
    [
        ("order @ Not Found", "404", "977"),
        ("status 402 for a charge of @", "500", "404"),
        ("the status @ is unknown", "40412", "200.50"),
        (ELIXIR + "{:error, {:no_order, @}}", "404", "500"),
        (ELIXIR + "{:error, {:unknown_plan, :@}}", "gold", "silver"),
        (ELIXIR + "{:error, %Shop.Patient{ward: :@}}", "oncology", "maternity"),
        ("refused: {'code': '@'}", "black_friday", "staff_only"),
        ("could not be converted. Path: $.by.@ | LineNumber: 0", "alice", "bob"),
        ("Cannot read properties of undefined (reading '@')", "alice", "bob"),
    ],
)
def test_a_value_is_not_taken_for_a_code_or_a_field(template, one, other):
    job, other_job = (
        explained(template.replace("@", each), Call((each,), {})) for each in (one, other)
    )

    assert one not in job.masked_error
    assert job.cause == other_job.cause


@pytest.mark.parametrize(
    ("error", "payload", "private"),
    [
        ('Error: {"code":"summer_sale"}', {"url": "https://a.example/?c=summer_sale"}, "summer"),
        ("failed with {:error, :john_smith}", {"text": f"{'Hi. ' * 50}John Smith"}, "john"),
        ("Path: $.scores.user42 | LineNumber: 0", {"scores": {"user42": "x"}}, "42"),
    ],
)
def test_a_part_of_a_value_or_a_numbered_key_is_not_shown(error, payload, private):
    assert private not in explained(error, json.dumps(payload).encode()).masked_error


def test_a_key_that_is_in_no_payload_is_not_shown_either():
    error = '[{"code": "too_big", "path": ["balances", "alice"], "message": "Too big"}]'

    assert explained(error).masked_error == "[balances.*: too_big]"


def test_a_status_is_shown_where_the_payload_cannot_be_read():
    job = explained("shop.Declined: alice got status 402", Call((Opaque("A"),), {}, None, True))

    assert job.masked_error == "shop.Declined: [status 402]"
    assert error_type(job.masked_error) == "shop.Declined"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("HTTP Error 429: Too Many Requests", "9901f858"),
        ("503 Server Error: Service Unavailable for url: https://a.test/b", "f5dee177"),
        ("Response status code does not indicate success: 400 (Bad Request).", "148c98de"),
        ("json: cannot unmarshal string into Go struct field A.amount of type int64", "3bfa6224"),
        ("missing field `to` at line 1 column 2", "f67c11b8"),
        ('failed with {:error, "no such user"}', "c6dd17e7"),
        ("failed with :timeout", "f4a05148"),
        (
            "1 validation error for M\nto\n  Field required [type=missing, input_value={}]",
            "9cb27699",
        ),
    ],
)
def test_a_cause_that_told_its_failure_keeps_its_released_id(error, cause):
    assert explained(error).cause == cause

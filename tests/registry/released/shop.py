"""The application from which an earlier jobctl wrote the manifest beside it."""

import dataclasses
import datetime
import decimal
import enum
import functools
import uuid
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

import celery
import pydantic

import jobctl

app = celery.Celery(broker="memory://", set_as_current=False)
registry = jobctl.Registry()


class Speed(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    expires: datetime.date


class Bank(pydantic.BaseModel, str_strip_whitespace=True, populate_by_name=True):
    kind: Literal["bank"]
    iban: str = pydantic.Field(min_length=4, alias="IBAN")


class Point(NamedTuple):
    x: int
    y: int = 0


@registry.payload("pay", version=2, retired=["legacy"])
class Pay(pydantic.BaseModel):
    cents: Annotated[int, pydantic.Field(gt=0)]
    by: Annotated[Card | Bank, pydantic.Field(discriminator="kind")] | None = None
    fee: decimal.Decimal = decimal.Decimal(0)
    extra: dict[str, Any] = {}
    counts: dict[int, int] = {}
    token: pydantic.SecretStr | None = None
    at: pydantic.AwareDatetime | None = None
    place: Point | None = None
    tags: set[str] = set()


@registry.upcaster("pay", 1)
def _(old):
    return {"cents": old["amount"] * 100}


class Line(TypedDict):
    sku: uuid.UUID
    parts: NotRequired[list["Line"]]


@registry.payload("ship")
@dataclasses.dataclass
class Ship:
    lines: list[Line]
    speed: Speed = Speed.SLOW


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Prepared(celery.Task):
    def before_start(self, task_id, args, kwargs):
        pass


@app.task(name="pay", shared=False)
def pay(**payload):
    return registry.decode("pay", payload)


@app.task(name="ship", shared=False, base=Prepared)
def ship(lines, speed="slow"):
    pass


@app.task(name="mail", shared=False)
@logged
def mail(to: str, title: str | None = None, headers: dict | None = None):
    pass


@app.task(name="relay", shared=False)
def relay(to: str, title="", **rest):
    return rest


@app.task(name="ignore", shared=False)
def ignore(to: str, title="", **rest):
    pass

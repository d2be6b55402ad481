# Made by `jobctl demo`.
"""The payload contracts of a small shop. Edit them, and run `jobctl decode` again."""

from typing import Any

import pydantic

import jobctl

registry = jobctl.Registry()


# A deploy removed this handler, and the next one brought it back.
@registry.payload("send-email")
class SendEmail(pydantic.BaseModel):
    to: str
    subject: str = ""


@registry.payload("email:welcome", version=2)
class Welcome(pydantic.BaseModel):
    email: str


@registry.upcaster("email:welcome", 1)
def _(old: dict[str, Any]) -> dict[str, Any]:
    return {"email": old["address"]}


# `size` was renamed to `width` without a new version, so old jobs would lose it.
@registry.payload("resize-image")
class ResizeImage(pydantic.BaseModel):
    image_id: int
    width: int = 640


@registry.payload("charge-card", version=2)
class ChargeCard(pydantic.BaseModel):
    order_id: int


@registry.upcaster("charge-card", 1)
def _order_from_number(old: dict[str, Any]) -> dict[str, Any]:
    raise ConnectionError("the demo has no orders database to look the number up in")

"""Shared and recursive types, from which each release wrote a manifest and fixtures."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

import jobctl

registry = jobctl.Registry()


class Address(BaseModel):
    city: str
    street: str = ""
    country: Literal["de", "fr", "uk"] = "uk"
    lines: list[str] = []


@registry.payload("order")
class Order(BaseModel):
    billing: Address
    shipping: Address | None = None
    by_name: dict[str, Address] = {}


class Text(BaseModel):
    kind: Literal["text"]
    words: str = ""


class Row(BaseModel):
    kind: Literal["row"]
    cells: list["Block"] = []


@registry.payload("page")
class Page(BaseModel):
    kind: Literal["page"]
    blocks: list["Block"] = []
    previous: "Page | None" = None


Block = Annotated[Text | Row | Page, Field(discriminator="kind")]
Row.model_rebuild()
Page.model_rebuild()


def deliver(order: Order, to: Address, label: Page | None = None):
    pass

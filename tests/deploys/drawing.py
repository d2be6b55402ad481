"""Draws a deploy: what changes in the code, and what the traffic is like."""

from dataclasses import dataclass, replace

# These can break no job, whatever the traffic. What the others do is left to the worker.
HARMLESS = ("none", "add-optional", "add-handler")
RISKY = (
    "remove-handler",
    "move-handler",
    "rename",
    "rename-required",
    "add-required",
    "insert-optional",
    "change-type",
    "remove-enum-member",
)
CHANGES = HARMLESS + RISKY

# backlog: jobs wait for a worker. kept, deleted: workers keep up, and finished jobs stay or go.
TRAFFIC = ("backlog", "kept", "deleted")

_RENAMES = {"rename": {"note": "remark"}, "rename-required": {"speed": "pace"}}


@dataclass(frozen=True)
class Field:
    """A field of the job `order`, in no language."""

    name: str
    type: str  # text, number, list, speed or slow
    is_required: bool = True


_SPEED, _TAGS = Field("speed", "speed"), Field("tags", "list")
_NOTE = Field("note", "text", is_required=False)
_GIFT = Field("gift", "text", is_required=False)
_FIELDS = {
    "add-optional": (_SPEED, _TAGS, _NOTE, _GIFT),
    "insert-optional": (_SPEED, _TAGS, _GIFT, _NOTE),
    "add-required": (_SPEED, _TAGS, Field("count", "number"), _NOTE),
    "rename": (_SPEED, _TAGS, replace(_NOTE, name="remark")),
    "rename-required": (replace(_SPEED, name="pace"), _TAGS, _NOTE),
    "change-type": (_SPEED, _TAGS, replace(_NOTE, type="number")),
    "remove-enum-member": (replace(_SPEED, type="slow"), _TAGS, _NOTE),
}


@dataclass(frozen=True)
class Deploy:
    change: str
    traffic: str
    orders: int  # how many are sent before the deploy, and again after it

    @property
    def drops_a_name(self):
        return self.change in ("remove-handler", "move-handler")


def draw(dice, changes, traffic):
    """Return a deploy with one of these changes and kinds of traffic. A third are harmless."""
    change = dice.choices(changes, [4 if each in HARMLESS else 3 for each in changes])[0]
    return Deploy(change, dice.choice(traffic), orders=dice.randint(1, 4))


def order_fields(change):
    """Return the fields of `order` in the release that has this change."""
    return _FIELDS.get(change, (_SPEED, _TAGS, _NOTE))


def order_payload(number):
    """Return what the old release sends. The note tells one job from another."""
    return {"speed": "fast", "tags": ["fragile"], "note": f"parcel {number}"}


def arrived_whole(payload, received, change):
    """Return whether a handler got each value of the payload, in the field that is meant for it."""
    renames = _RENAMES.get(change, {})
    return all(received.get(renames.get(key, key)) == value for key, value in payload.items())

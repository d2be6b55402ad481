"""The application's payloads, for jobctl's registry and for the bare loops alike."""

from collections import Counter

import pydantic


class Notice(pydantic.BaseModel):
    account: str
    email: str
    subject: str
    order: int
    urgent: bool
    tags: list[str]


CURRENT = {"app.send_email": 2, "app.charge_card": 1, "app.build_report": 1, "app.sync_account": 1}


def upcast_email(old):
    old["email"] = old.pop("address")
    return old


def verdicts(jobs):
    """How many of these (name, version, payload) decode."""
    found = Counter()
    for name, version, payload in jobs:
        try:
            if version < CURRENT[name]:
                payload = upcast_email(payload)
            Notice.model_validate(payload)
            found["ok"] += 1
        except (KeyError, pydantic.ValidationError):
            found["undecodable"] += 1
    return found

"""What jobctl is given as --registry."""

from payloads import CURRENT, Notice, upcast_email

import jobctl

registry = jobctl.Registry()
for name, version in CURRENT.items():
    registry.payload(name, version=version)(type("Notice", (Notice,), {}))
registry.upcaster("app.send_email", 1)(upcast_email)

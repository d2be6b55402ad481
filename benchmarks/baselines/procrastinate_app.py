"""The live Procrastinate worker's app."""

import os

import procrastinate
from app import handle
from payloads import CURRENT

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=os.environ["STORE_URL"]))
for name in CURRENT:
    app.task(name=name)(handle)

import json
import sys
import textwrap
from pathlib import Path

from jobctl.compat import manifest
from jobctl.compat.manifest_diff import compare
from jobctl.config.registry_loader import combine, load_checker
from jobctl.model import Job

HEADER = """
import dataclasses, datetime, decimal, enum, functools, uuid
from typing import *
import jobctl
from pydantic import *
registry = jobctl.Registry()
"""

WELCOME = """
@registry.payload("email:welcome", version=3, aliases=["welcome-email"], retired=["legacy_id"])
class Welcome(BaseModel):
    email: str
    locale: str

@registry.upcaster("email:welcome", 1)
def _(old):
    return {"email": old["address"]}

@registry.upcaster("email:welcome", 2)
def _(old):
    return {**old, "locale": "en"}
"""


def write(source, name="app.py", header=HEADER):
    """Write a module as a new release would, so that the next import sees it."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + textwrap.dedent(source))
    sys.modules.pop(name.removesuffix(".py").replace("/", "."), None)
    # Bytecode is matched to its source by the second, which two releases here can share.
    for cached in path.parent.glob("__pycache__/*.pyc"):
        cached.unlink()


def build_checker(source, *specs):
    write(source)
    return load(*specs or ["app:registry"])


def load(*specs, timeout=30):
    return load_checker(specs, folder=Path.cwd(), timeout=timeout)


def rule(judge, name, body, version=1):
    stored = json.dumps(body) if isinstance(body, dict) else body
    [ruling] = judge.check([Job.bare(name, version, stored)])
    return ruling


def recorded(judge):
    """The judge's manifest, after a trip through its text."""
    return manifest.parse(manifest.describe(judge).text(), Path("jobs.manifest.json"))


def recorded_judge(judge):
    return combine([manifest.as_registry(recorded(judge))])


def changes(before, after):
    return compare(recorded(before), manifest.describe(after))

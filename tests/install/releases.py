"""Every supported minor release of each queue library, oldest first."""

import re

from tests.support.servers import ROOT

RELEASES = {
    "celery": ["5.3", "5.4", "5.5", "5.6", "5.7"],
    "rq": ["1.16", *(f"2.{minor}" for minor in range(13)), "3.0", "3.1"],
    "dramatiq": ["1.17", "1.18", "2.0", "2.1", "2.2"],
    "procrastinate": ["2.15", *(f"3.{minor}" for minor in range(11))],
}
_EXTRAS = {"celery": "[redis]", "dramatiq": "[redis]", "procrastinate": "[django,sqlalchemy]"}


def requirements(system, release):
    """What an application on that release asks for."""
    # Celery admits any later Kombu, but an application that pinned one pinned the other.
    kombu = [f"kombu=={release}.*"] if system == "celery" else []
    return [f"{system}{_EXTRAS.get(system, '')}=={release}.*", *kombu]


def documented():
    """The table in docs/install.md, as {system: (commands from, guard from)}."""
    text = (ROOT / "docs/install.md").read_text()
    rows = re.findall(r"^\| (\w+) \| (\d+\.\d+) \| (\d+\.\d+) \|", text, re.MULTILINE)
    return {name.lower(): (commands, guard) for name, commands, guard in rows}

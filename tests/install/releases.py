"""Every supported minor release of each queue library, oldest first."""

from tests.support.manual import block_starting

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
    """The table in docs/install.md, as {system: (commands from, guard from, tested up to)}."""
    _, *rows = map(str.split, block_starting("install.md", "text", "System ").splitlines())
    return {name.lower(): tuple(releases) for name, *releases in rows}

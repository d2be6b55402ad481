"""Works out where the scheduler that an app gives beat keeps its entries."""

from typing import Any

from celery.utils.imports import load_extension_class_names, symbol_by_name

# The packages whose schedulers jobctl can read.
_KNOWN_PACKAGES = ("celery", "redbeat", "django_celery_beat")
# A subclass that has one of these may take its entries from anywhere.
_LOADERS = ("setup_schedule", "get_schedule", "schedule", "all_as_schedule", "merge_inplace")


def scheduler_of(app: Any) -> Any:
    """Return the class of the app's scheduler, or None if it cannot be imported."""
    try:
        aliases = dict(load_extension_class_names("celery.beat_schedulers"))
        scheduler = symbol_by_name(app.conf.beat_scheduler, aliases)
    except Exception:
        return None
    return scheduler if isinstance(scheduler, type) else None


def unreadable_scheduler(app: Any) -> str | None:
    """Return the name of the app's scheduler, if jobctl cannot tell where its entries are."""
    name = str(app.conf.beat_scheduler)
    if (scheduler := scheduler_of(app)) is None:
        # RedBeat's entries are read without RedBeat.
        return None if name.startswith("redbeat.") else name
    own = [each for each in scheduler.__mro__[:-1] if _package_of(each) not in _KNOWN_PACKAGES]
    loaders = set(_LOADERS)
    if not _is_database_scheduler(scheduler):
        loaders |= {"tick", "sync", "__init__"}
    is_unknown = len(own) == len(scheduler.__mro__) - 1
    return name if is_unknown or any(loaders & vars(each).keys() for each in own) else None


def _is_database_scheduler(scheduler: Any) -> bool:
    """Return whether a class is django-celery-beat's scheduler, or inherits from it."""
    return any(_package_of(each) == "django_celery_beat" for each in scheduler.__mro__)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]

"""Finds the registries that JOBCTL_REGISTRY names, in the environment or in Django's settings."""

import os
import pkgutil
import re
import sys
from contextlib import suppress

from jobctl.common.option_values import registry_specs
from jobctl.errors import RegistryError
from jobctl.registry.registry import Registry

_SETTING = "JOBCTL_REGISTRY"


def configured_registry() -> Registry | None:
    """Import and return the one registry that the setting names, if it names any."""
    found = {id(each): each for each in registries_in(registry_setting())}
    if len(found) > 1:
        raise RegistryError(
            f"{_SETTING} names {len(found)} registries, and this guard takes one. Name only one."
        )
    return next(iter(found.values()), None)


def registry_setting() -> str:
    """Return the text of the setting. The environment outranks Django."""
    return os.environ.get(_SETTING) or _django_setting()


def _django_setting() -> str:
    """Return Django's JOBCTL_REGISTRY setting, or "" outside a Django project."""
    loaded = sys.modules.get("django.conf")
    if "DJANGO_SETTINGS_MODULE" in os.environ or (loaded and loaded.settings.configured):
        # A service may have the variable without the project.
        with suppress(ImportError):
            from django.conf import settings

            named = getattr(settings, _SETTING, None) or ""
            return named if isinstance(named, str) else ",".join(named)
    return ""


def registries_in(setting: str) -> list[Registry]:
    """Import the registries that the setting names. Its other entries are left out."""
    specs, _ = registry_specs(setting)
    found = (_load(spec) for spec in specs if re.fullmatch(r"[\w.]+:[\w.]+", spec))
    return [each for each in found if isinstance(each, Registry)]


def _load(spec: str) -> object:
    try:
        return pkgutil.resolve_name(spec)
    except (ImportError, AttributeError) as error:
        raise RegistryError(
            f"{_SETTING} names '{spec}', which cannot be imported here: {error}."
        ) from error

"""Keeps one profile's settings from reaching another."""

import os
from collections.abc import Mapping
from typing import Any

from jobctl.config.settings import find_settings_file, variable_for
from jobctl.registry.importing import DJANGO_SETTINGS

# The settings that name one store or one application.
OF_ONE_PROFILE = ("url", "profile", "system", "namespace", "registry", "password_file")


def ignored_variables() -> list[str]:
    """Return the environment variables that are set and would outrank every profile."""
    return [name for name in map(variable_for, OF_ONE_PROFILE) if os.environ.get(name, "").strip()]


def profile_environment(flags: Mapping[str, Any], name: str) -> dict[str, str]:
    """Return the environment for a process that reads one of several profiles."""
    left_out = ignored_variables()
    if "folder" in find_settings_file(flags).profiles[name]:
        # Its code is another application than the one that this shell is set up for.
        left_out.append(DJANGO_SETTINGS)
    return {key: value for key, value in os.environ.items() if key not in left_out}

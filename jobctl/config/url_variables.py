"""Expands `${NAME}` in the settings file's `url`."""

import re
from collections.abc import Mapping

from jobctl.backends.address import is_secret_key
from jobctl.common import redaction
from jobctl.errors import UsageError

# Any other `$` is an ordinary character, which passwords often have.
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(:?[-?][^}]*)?\}", re.ASCII)


def expand_variables(url: str, environment: Mapping[str, str], where: str) -> str:
    """Return `url` with each variable's value. Raises UsageError if one is unset or empty."""

    def value_of(found: re.Match[str]) -> str:
        name = found[1]
        if found[2]:
            raise UsageError(f"The url in {where} takes no default. Write only ${{{name}}}.")
        if not (value := environment.get(name, "").strip()):
            raise UsageError(
                f"The url in {where} needs the environment variable {name}, which is unset or "
                "empty. Set it."
            )
        # The URL's parser finds a password in its proper place. This one may be misplaced.
        if is_secret_key(name):
            redaction.remember(value)
        return value

    return _VARIABLE.sub(value_of, url)

"""`jobctl completion`."""

from typing import Annotated

from typer import Argument

from jobctl.cli.completion import SCRIPTS
from jobctl.common.option_values import choice


def completion(shell: Annotated[str, Argument(metavar="SHELL", help="bash, zsh or fish.")]) -> int:
    """It completes commands and flags, and wire names from the store.

    \b
    Example: eval "$(jobctl completion bash)"
    """
    print(SCRIPTS[choice(shell, SCRIPTS, "SHELL")], end="")
    return 0

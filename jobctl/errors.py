"""The errors that a user can act on. Each message says what is wrong and what to do next."""


class JobctlError(Exception):
    """jobctl cannot tell, or cannot go on."""

    exit_code = 3


class UsageError(JobctlError):
    """A wrong flag, setting or input file."""

    exit_code = 2


class NotFound(JobctlError):
    """The job that was asked for is not there."""

    exit_code = 1


class StoreError(JobctlError):
    """The store answered, and refused or failed."""


class StoreDown(StoreError):
    """The store cannot be reached, refused the login or did not answer in time."""


class WriteRefused(StoreError):
    """The store refused a write, and is known to have made none of it."""


class NoQueueFound(JobctlError):
    """The store holds no queue that jobctl knows."""


class NotEditable(Exception):
    """One job cannot be edited so. The text says why, and holds no payload value."""

    def __init__(self, why: str, next_step: str | None = None) -> None:
        super().__init__(why)
        self.next_step = next_step  # as `Skip` has it


class RegistryError(JobctlError):
    """A registry cannot be loaded, is inconsistent, or its decoder broke down."""

"""The releases of Dramatiq that jobctl works with, and what differs between them."""

import dramatiq

from jobctl.releases import DRAMATIQ


def require_supported() -> None:
    DRAMATIQ.require(dramatiq.__version__)

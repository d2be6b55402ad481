"""The releases of Celery that jobctl works with, and what differs between them."""

import celery

from jobctl.releases import CELERY


def require_supported() -> None:
    CELERY.require(celery.__version__)

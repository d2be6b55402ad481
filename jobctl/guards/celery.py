"""The guard for Celery on a Redis broker: `install(app, registry)`."""

from jobctl.systems.celery.guard import install

__all__ = ["install"]

"""The guard for Dramatiq on Redis: `install(broker, registry)`."""

from jobctl.systems.dramatiq.guard import install

__all__ = ["install"]

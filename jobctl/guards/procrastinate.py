"""The guard for Procrastinate: `install(app, registry)`."""

from jobctl.systems.procrastinate.guard import install

__all__ = ["install"]

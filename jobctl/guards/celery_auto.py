"""Importing this module guards every Celery app of the process, with JOBCTL_REGISTRY."""

from celery import Celery

from jobctl.guards.auto_install import guard_every, run_program
from jobctl.guards.celery import install

guard_every(Celery, install)

if __name__ == "__main__":
    run_program()

"""Importing this module guards every Dramatiq RedisBroker of the process, with JOBCTL_REGISTRY."""

from dramatiq.brokers.redis import RedisBroker

from jobctl.guards.auto_install import guard_every, run_program
from jobctl.guards.dramatiq import install

guard_every(RedisBroker, install)

if __name__ == "__main__":
    run_program()

"""Importing this module guards every Procrastinate app of the process, with JOBCTL_REGISTRY."""

from procrastinate import App

from jobctl.guards.auto_install import guard_every, run_program
from jobctl.guards.procrastinate import install

guard_every(App, install)

if __name__ == "__main__":
    run_program()

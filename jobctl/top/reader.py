"""A reader process: it opens one profile's store and registry, and answers requests for pages."""

import gc
import os
import pickle
import signal
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from io import BufferedRWPair
from pathlib import Path

from jobctl.cli.printer import Printer
from jobctl.config.session import Session
from jobctl.top.pages import Failure, Page, Request, Topic

# Set for a reader alone. It is the file descriptor of its socket to the view.
SOCKET_VARIABLE = "_JOBCTL_TOP_SOCKET"
LENGTH_BYTES = 8


def framed(message: Request | Page | Failure) -> bytes:
    """Return a message's bytes, after their length. Both ends are jobctl's own processes."""
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data


@cache
def connection() -> BufferedRWPair | None:
    """Return the connection to the view, or None if this process is no reader."""
    if not (number := os.environ.pop(SOCKET_VARIABLE, None)):
        return None
    own = socket.socket(fileno=int(number))
    own.set_inheritable(False)
    own.setblocking(True)
    return own.makefile("rwb")


def send(view: BufferedRWPair, message: Page | Failure) -> None:
    view.write(framed(message))
    view.flush()


def serve(view: BufferedRWPair, session: Session, printer: Printer) -> None:
    """Answer requests until the view closes. An error ends this process, and another starts."""
    from jobctl.top import detail_pages
    from jobctl.top.overview import Overview

    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    overview = Overview()
    while length := view.read(LENGTH_BYTES):
        request: Request = pickle.loads(view.read(int.from_bytes(length)))
        if session.opened:
            session.opened.renew()
        with suppress(AttributeError):
            del session.checker  # it may rest on the workers that were live at the last read
        match request.topic:
            case Topic.NAMES:
                page = overview.read(session)
            case Topic.CAUSES:
                page = detail_pages.causes(session)
            case Topic.QUEUES:
                page = detail_pages.queues(session)
            case Topic.WORKERS:
                page = detail_pages.workers(session)
            case Topic.HISTORY:
                page = detail_pages.history(session, request)
            case Topic.JOBS:
                page = detail_pages.jobs(session, request)
            case _:
                page = detail_pages.job(session, printer, request)
        send(view, page)
        # This also closes a scan that a page left half read.
        gc.collect()


def kill(pid: int) -> None:
    """End a reader at once, with whatever it has started."""
    groups = [pid]
    # An `exec:` decoder has a group of its own. Without /proc, it ends as its input closes.
    with suppress(OSError):
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            groups += map(int, file.read_text().split())
    for group in reversed(groups):
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def _end_with_parent(parent: int) -> None:
    """End this reader once the view has gone, even in the middle of a read that hangs."""
    while os.getppid() == parent:
        time.sleep(0.5)
    kill(os.getpid())

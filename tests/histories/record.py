"""What happened in a history. Every process appends to one file, so its order is that of time."""

import json
import os
import threading
import time


class Record:
    def __init__(self, path):
        self.path, self._known = path, []
        self._turn = threading.Lock()
        path.touch()

    def add(self, what, **facts):
        event = {"what": what, **facts, "by": os.getsid(0), "at": round(time.monotonic(), 3)}
        with self.path.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def events(self, *whats, **facts):
        lines = self.path.read_text().split("\n")[:-1]
        with self._turn:
            self._known += [_read(json.loads(line)) for line in lines[len(self._known) :]]
        return [
            each
            for each in self._known
            if (not whats or each["what"] in whats) and facts.items() <= each.items()
        ]


def _read(line):
    """tests/headgate_app prints a line of its own for each run, and its ids begin with the name."""
    return line if "what" in line else {"what": "began", "name": line["id"].partition("/")[0]}

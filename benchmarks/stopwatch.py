"""Runs a command, and writes its seconds, processor seconds, peak KiB and exit code to a file.

    python -I -S stopwatch.py FILE COMMAND...

Linux starts a child's peak memory at its parent's size, so the parent has to be this small.
"""

import os
import sys
import time

report, *command = sys.argv[1:]
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
seconds = time.perf_counter() - began
with open(report, "w") as file:
    code = os.waitstatus_to_exitcode(status)
    print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, code, file=file)

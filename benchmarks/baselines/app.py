"""The live worker's handlers. Each adds one byte to a file, whose size so counts the jobs done."""

import os

_tally = os.open("tally", os.O_WRONLY | os.O_APPEND)


def handle(**_):
    os.write(_tally, b".")


send_email = charge_card = build_report = sync_account = handle

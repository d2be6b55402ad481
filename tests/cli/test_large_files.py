"""Archives and journals of any size or depth are read in bounded memory, or refused clearly."""

import json
import resource
import tracemalloc
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobctl.model import Selection
from jobctl.operations import jsonl_reader
from jobctl.operations.history import changes
from jobctl.operations.journal import JournalFile
from tests.support.command import installed, jobctl

SAMPLES = Path(__file__).with_name("released") / "541da58"
READERS = {
    "discarded.jsonl": ("restore", "big.jsonl", "--force", "--json"),
    "changes.jsonl": ("history", "--journal", "big.jsonl", "--json"),
}
each_file = pytest.mark.parametrize("sample", READERS)


def within_1_gb(*words):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    return installed(*words, preexec_fn=cap)


def write_with_a_hole(head, tail):
    """Write a file with 2 GB of zero bytes in the middle, which take no room on disk."""
    with open("big.jsonl", "wb") as file:
        file.write(head)
        file.seek(2 << 30)
        file.write(tail)


@each_file
@pytest.mark.parametrize("shape", ["long", "many objects"])
def test_a_line_that_does_not_fit_in_memory_is_refused(queue, sample, shape):
    if shape == "long":
        write_with_a_hole(b'{"format":1,"x":"', b'"}\n')
    else:
        Path("big.jsonl").write_bytes(b'{"format":1,"x":[' + b"{}," * 15_000_000 + b"{}]}\n")

    result = within_1_gb(*READERS[sample])

    assert (result.code, "too large for the memory" in result.text) == (3, True), result.text


@each_file
@pytest.mark.parametrize("line", [b"\n", b"x\n"])
def test_a_file_of_other_lines_is_refused_without_reading_it_all(queue, sample, line):
    Path("big.jsonl").write_bytes(line * 20_000)

    assert "jobctl did not write it" in jobctl(*READERS[sample]).err


def test_a_journal_line_900_levels_deep_is_passed_over():
    first, *rest = (SAMPLES / "changes.jsonl").read_text().splitlines()
    deep = first[:-1] + ',"archive":' + "[" * 900 + "]" * 900 + "}"
    Path("big.jsonl").write_text("\n".join([deep, *rest]))

    assert jobctl(*READERS["changes.jsonl"]).json["runs"][0]["action"] == "discard"


def test_runs_that_were_cut_off_are_not_held_in_memory():
    """Each line takes about 700 KB once it is read."""
    intent = json.loads((SAMPLES / "changes.jsonl").read_text().splitlines()[0])
    intent |= {"more": [{}] * 10_000}
    line = json.dumps(intent, separators=(",", ":")) + "\n"
    Path("big.jsonl").write_text("".join(line.replace(intent["run"], str(n)) for n in range(40)))
    tracemalloc.start()

    found = sum(1 for _ in changes(JournalFile(Path("big.jsonl")).forwards(), Selection()))

    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found, peak < 12 << 20) == (40, True), peak


def test_history_refuses_more_runs_than_it_can_hold(monkeypatch):
    monkeypatch.setattr("jobctl.operations.history._MOST_RUNS", 3)
    words = ("history", "--json", "--journal", SAMPLES / "changes.jsonl")

    assert "--since or --limit" in jobctl(*words).err
    assert len(jobctl(*words, "--limit=2").json["runs"]) == 2


@given(st.lists(st.text("ab", max_size=12)), st.integers(1, 8))
def test_lines_are_the_same_in_both_directions_for_any_block_size(lines, block):
    data = "\n".join(lines).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl_reader, "_BLOCK", block)
        reader = jsonl_reader.LineReader(BytesIO(data), Path())
        forwards, backwards = list(reader.forwards()), list(reader.backwards())

    assert forwards == data.splitlines(keepends=True)
    assert [text for _, text in backwards] == data.split(b"\n")[::-1]
    assert all(data[start:].split(b"\n")[0] == text for start, text in backwards)

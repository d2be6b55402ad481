"""Turns values into table cells, in the words and colours that the other commands use."""

from collections.abc import Mapping

from jobctl.cli import check_report, output
from jobctl.model import Verdict
from jobctl.top.pages import Cell

LEVEL_STYLES = {level.name: style for level, style in check_report.STYLES.items()}
UNKNOWN = Cell("?")


def cell(value: object) -> Cell:
    """Return the cell of a value. None is a value that does not apply."""
    return Cell(output.cell_text(value))


def known(value: object) -> Cell:
    """Return the cell of a value. None is a value that the store does not show."""
    return UNKNOWN if value is None else cell(value)


def coloured(word: str) -> Cell:
    """Return the cell of a state or a verdict."""
    return Cell(str(word), output.COLOURS.get(word, ""))


def verdicts_cell(verdicts: Mapping[Verdict, int]) -> Cell:
    """Return the one verdict of some jobs, or else how many have each that is not `ok`."""
    if not verdicts:
        return UNKNOWN
    if len(verdicts) == 1:
        return coloured(next(iter(verdicts)))
    others = sorted(
        (each for each in verdicts if each is not Verdict.OK),
        key=lambda each: (each is Verdict.UNCHECKED, each is Verdict.LOSSY),
    )
    text = ", ".join(f"{verdicts[each]:,} {each}" for each in others)
    return Cell(text, coloured(others[0]).style)

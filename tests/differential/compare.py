"""One application, run bare and guarded: each difference must be one that the manual lists."""

import re
from pathlib import Path

GUARDS_PAGE = Path(__file__).resolve().parents[2] / "docs/guards.md"


def listed_differences():
    """The names in the first column of the page's table of differences."""
    section = GUARDS_PAGE.read_text().partition("## What a guard changes")[2].partition("\n## ")[0]
    return set(re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE))


def compare(bare, guarded, expected):
    """`bare` and `guarded` map each scenario to what was observed of it.

    `expected` maps the scenarios that differ to the name of the difference in the manual, and to
    what is observed under the guard. Every other scenario must be the same in both runs.
    """
    assert bare.keys() == guarded.keys() >= expected.keys()
    for scenario, observed in bare.items():
        assert observed, f"nothing was observed of {scenario}"
        if scenario not in expected:
            found = guarded[scenario]
            assert found == observed, f"the guard changes {scenario}: {observed} to {found}"
            continue
        difference, under_the_guard = expected[scenario]
        assert difference in listed_differences(), f"docs/guards.md lacks `{difference}`"
        assert guarded[scenario] == under_the_guard != observed, (scenario, guarded[scenario])

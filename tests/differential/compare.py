"""One application, run bare and guarded: each difference must be one that the manual lists."""

from tests.support.manual import has_identifier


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
        assert has_identifier("guards.md", difference), f"docs/guards.md lacks `{difference}`"
        assert guarded[scenario] == under_the_guard != observed, (scenario, guarded[scenario])

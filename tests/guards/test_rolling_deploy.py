from contextlib import closing
from importlib.metadata import version

import pytest

from tests.guards.dramatiq_site import DramatiqSite
from tests.guards.procrastinate_site import ProcrastinateSite
from tests.guards.rolling_deploy import rolling_deploy
from tests.guards.rq_site import RqSite

# The oldest release that each guard works with, and the glue.
SITES = {
    "dramatiq": ((1, 17), DramatiqSite),
    "rq": ((2, 3), RqSite),
    "procrastinate": ((3, 2), ProcrastinateSite),
}


@pytest.mark.slow
@pytest.mark.parametrize("system", SITES)
def test_a_rolling_deploy_loses_no_job_and_runs_none_twice(system, request, tmp_path):
    oldest, kind = SITES[system]
    if tuple(map(int, version(system).split(".")[:2])) < oldest:
        pytest.skip(f"the guard does not work with {system} {version(system)}")
    with closing(kind(request.getfixturevalue(f"{kind.engine}_url"), tmp_path)) as site:
        rolling_deploy(site)

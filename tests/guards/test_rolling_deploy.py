from contextlib import closing

import pytest

from tests.guards.procrastinate_site import ProcrastinateSite
from tests.guards.rolling_deploy import rolling_deploy
from tests.guards.rq_site import RqSite
from tests.guards.sites import DramatiqSite
from tests.support.procrastinate_releases import needs_guard


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [DramatiqSite, RqSite, pytest.param(ProcrastinateSite, marks=needs_guard)],
    ids=lambda k: k.__name__,
)
def test_a_rolling_deploy_loses_no_job_and_runs_none_twice(kind, request, tmp_path):
    with closing(kind(request.getfixturevalue(f"{kind.engine}_url"), tmp_path)) as site:
        rolling_deploy(site)

import pytest


@pytest.fixture
def point_at(monkeypatch, request):
    """Points jobctl at a harness's queue, and closes the harness after the test."""

    def point_at(harness):
        request.addfinalizer(harness.close)
        monkeypatch.setenv("JOBCTL_URL", harness.url)
        return harness

    return point_at

"""`manage.py jobctl --all-profiles`, where one profile is the project and one is not."""

import pytest

from tests.django.project import Project
from tests.django.test_celery_project import CELERY_APP, TASKS, send

pytestmark = pytest.mark.slow

SETTINGS = """
    [profiles.shop]
    [profiles.other]
    url = "{url}"
    folder = "other"
    registry = "shop.tasks"
"""


def test_the_project_is_the_code_of_only_its_own_profile(tmp_path, redis_url):
    send(redis_url, "shop.tasks.charge", 1)
    project = Project(tmp_path, CELERY_BROKER_URL=redis_url)
    project.write("config/celery.py", CELERY_APP)
    project.write("shop/tasks.py", TASKS)
    project.write("other/shop/tasks.py", "def refund(amount): ...")
    project.write("jobctl.toml", SETTINGS.format(url=redis_url))

    result = project.jobctl("check", "--all-profiles", "--json")

    profiles = result.json["profiles"]
    assert result.code == 2
    assert {name: each["metrics"]["will-fail"] for name, each in profiles.items()} == {
        "shop": 0,
        "other": 1,
    }

"""A Django project on django-rq."""

import json

import pytest

from tests.django.project import CELERY_APP, Project, findings, needs

pytestmark = needs("django_rq")

HANDLER = """
    from shop.models import Order

    def charge(amount): ...
"""


def enqueue(url, *names, **kwargs):
    import redis
    import rq

    with redis.Redis.from_url(url) as client:
        for name in names:
            rq.Queue(connection=client).enqueue(name, kwargs=kwargs or {"amount": 1})


@pytest.fixture
def project(tmp_path, redis_url):
    project = Project(tmp_path, "django_rq", RQ_QUEUES={"default": {"URL": redis_url}})
    project.write("shop/tasks.py", HANDLER)
    return project


def test_handlers_are_anywhere_in_the_project_and_nothing_else_is_imported(project, redis_url):
    for name in ("shop/views.py", "helpers/mail.py", "jobs.py"):
        project.write(name, HANDLER)
    project.write("helpers/__init__.py", "")
    project.write("wipe.py", "open('wiped', 'w'); run = print")
    gone = ["shop.tasks.gone", "shop.moved.charge", "deleted_app.tasks.charge"]
    unknown = ["wipe.run", "this.s"]
    fine = ["shop.tasks.charge", "shop.views.charge", "helpers.mail.charge", "jobs.charge"]
    enqueue(redis_url, *fine, *gone, *unknown)
    enqueue(redis_url, "django.core.mail.mail_admins", subject="a", message="b")
    result = project.jobctl("decode", "--json")
    assert result.json["checked"] == 10
    assert findings(result) == dict.fromkeys(gone, "no-handler") | dict.fromkeys(
        unknown, "unchecked"
    )
    assert not (project.folder / "wiped").exists()
    assert "Zen of Python" not in result.text

    assert project.jobctl("manifest", "write").code == 0
    recorded = json.loads((project.folder / "jobs.manifest.json").read_text())["jobs"]
    assert set(recorded) == {*fine, "django.core.mail.mail_admins"}
    assert not (project.folder / "wiped").exists()
    assert project.jobctl("manifest", "check").code == 0


def test_the_guards_registry_joins_the_projects_functions(project, redis_url):
    project.write("shop/views.py", HANDLER)
    project.write(
        "shop/contracts.py",
        """
        import jobctl, pydantic

        registry = jobctl.Registry()

        @registry.payload("shop.tasks.charge")
        class Charge(pydantic.BaseModel):
            amount: str
        """,
    )
    enqueue(redis_url, "shop.tasks.charge", "shop.views.charge")
    expected = {"shop.tasks.charge": "undecodable"}
    spec = "shop.contracts:registry"
    assert findings(project.jobctl("decode", "--json", JOBCTL_REGISTRY=spec)) == expected
    project.set(JOBCTL_REGISTRY=spec)
    assert findings(project.jobctl("decode", "--json")) == expected


def test_queues_on_several_servers_are_listed(project, redis_server, redis_url):
    parts = {"HOST": "127.0.0.1", "PORT": redis_server.port}
    project.set(RQ_QUEUES={"default": {"URL": redis_url}, "low": parts, "mail": parts | {"DB": 2}})
    enqueue(redis_server.url(2), "shop.tasks.gone")
    result = project.jobctl("status")
    assert result.code == 2
    assert result.err.splitlines()[1:] == [
        f"  --system rq --url {redis_url}  # default, low",
        f"  --system rq --url {redis_server.url(2)}  # mail",
    ]
    result = project.jobctl("decode", "--json", "--url", redis_server.url(2))
    assert findings(result) == {"shop.tasks.gone": "no-handler"}

    enqueue(redis_url, "shop.tasks.charge")
    drain = ("drain-status", "shop.tasks.gone", "--quiet-for=0", "--url", redis_url, "--json")
    [doubt] = project.jobctl(*drain).json["doubts"]
    assert redis_server.url(2) in doubt


def test_the_key_prefix_is_the_applications(project, redis_url):
    import rq.defaults

    if not hasattr(rq.defaults, "RQ_KEY_PREFIX"):
        pytest.skip("this RQ has one prefix")
    enqueue(redis_url, "another.application")
    script = "import django_rq; django_rq.enqueue('shop.tasks.charge', 1)"
    assert project.manage("shell", "-c", script, RQ_KEY_PREFIX="shop").code == 0

    assert project.jobctl("drain-status", "shop.tasks.charge", RQ_KEY_PREFIX="shop").code == 1


def test_a_decorated_job_in_any_loaded_module_is_recorded(project):
    project.set(ROOT_URLCONF="config.urls")
    project.write("config/urls.py", "import shop.views")
    project.write(
        "shop/views.py", "import django_rq\n@django_rq.job\ndef build(): ...\ndef page(): ..."
    )

    assert project.jobctl("manifest", "write").code == 0

    recorded = json.loads((project.folder / "jobs.manifest.json").read_text())["jobs"]
    assert list(recorded) == ["shop.tasks.charge", "shop.views.build"]


def test_rq_beside_celery_is_chosen_with_system(project, redis_url):
    pytest.importorskip("celery")
    project.write("config/celery.py", CELERY_APP)
    project.set(CELERY_BROKER_URL=redis_url)
    enqueue(redis_url, "shop.tasks.charge")
    result = project.jobctl("status")
    assert (result.code, result.err.split("\n")[1:3]) == (2, ["  --system rq", "  --system celery"])
    assert project.jobctl("decode", "--system", "rq", "--json").json["verdicts"]["ok"] == 1


def test_the_project_is_the_registry_where_the_url_is_its_own_store(
    project, redis_server, redis_url
):
    enqueue(redis_url, "shop.tasks.gone")
    own = project.plain_jobctl("decode", "--json", JOBCTL_URL=redis_url)
    assert (own.code, findings(own)) == (1, {"shop.tasks.gone": "no-handler"})
    assert project.plain_jobctl("check", JOBCTL_URL=redis_url).code == 2

    enqueue(redis_server.url(2), "shop.tasks.gone")
    for command in ("decode", "check", "list"):
        other = project.plain_jobctl(command, JOBCTL_URL=redis_server.url(2))
        assert "config.settings was not used as the registry" in other.text

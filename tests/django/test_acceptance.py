"""A task moves to another module, in a pinned Django project with real Celery workers and beat."""

import pytest
import redis

from tests.django.project import CELERY_BEAT, CELERY_WORKER, GUARDED_CELERY_APP, Project, findings
from tests.support.environments import Environment
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OLD, NEW = "shop.tasks.send_invoice", "billing.tasks.send_invoice"
REGISTRY = """
    import jobctl

    registry = jobctl.Registry()
"""
ALIAS = f"""
    import pydantic

    @registry.payload({NEW!r}, aliases=[{OLD!r}])
    class Invoice(pydantic.BaseModel):
        order: int
"""
TASK = """
    from celery import shared_task
    from shop.models import Order

    @shared_task
    def send_invoice(order):
        with open("runs", "a") as runs:
            print(order, file=runs)
"""
# The row is overdue, so beat sends it once as it starts.
BACKLOG = f"""
    import datetime
    from django.core.management import call_command
    from django.utils import timezone
    from django_celery_beat.models import IntervalSchedule, PeriodicTask
    from shop.tasks import send_invoice

    call_command("migrate", verbosity=0)
    PeriodicTask.objects.create(
        name="daily invoice",
        task={OLD!r},
        kwargs='{{"order": 4}}',
        interval=IntervalSchedule.objects.create(every=1, period="days"),
        last_run_at=timezone.now() - datetime.timedelta(days=2),
    )
    send_invoice.delay(1)
    send_invoice.delay(order=2)
    send_invoice.apply_async([3], countdown=1)
"""


def test_a_moved_celery_task_is_caught_parked_and_recovered(tmp_path, redis_url):
    environment = Environment(
        tmp_path / "venv", "celery[redis]==5.5.*", "django==5.2.*", "django-celery-beat==2.8.*"
    )
    pins = environment.pins()
    environment.add_jobctl()
    assert pins <= environment.pins()
    assert not any(pin.startswith("psycopg") for pin in environment.pins())

    project = Project(
        tmp_path / "site",
        *("django_celery_beat", "billing"),
        python=environment.python,
        CELERY_BROKER_URL=redis_url,
        CELERY_BEAT_SCHEDULER="django_celery_beat.schedulers:DatabaseScheduler",
    )
    project.write("config/__init__.py", "from config.celery import app as celery_app")
    project.write("config/celery.py", GUARDED_CELERY_APP)
    project.write("config/contracts.py", REGISTRY)
    project.write("billing/__init__.py", "")
    project.write("shop/tasks.py", TASK)
    project.write("runs", "")
    project.execute(BACKLOG)
    before = project.jobctl("decode", "--json")
    assert (before.code, before.json["checked"], before.json["schedules_checked"]) == (0, 3, 1)

    # The task moves, and both commands object before it is deployed.
    (project.folder / "shop/tasks.py").rename(project.folder / "billing/tasks.py")
    decoded = project.jobctl("decode", "--json")
    assert (decoded.code, findings(decoded)) == (1, {OLD: "no-handler"})
    assert sorted(each["count"] for each in decoded.json["findings"]) == [1, 3]
    drain = project.jobctl("drain-status", OLD, "--json")
    assert (drain.code, drain.json["in_flight"]) == (1, 3)
    assert [each["id"] for each in drain.json["schedules"]] == ["daily invoice"]

    # It is deployed all the same.
    with redis.Redis.from_url(redis_url) as broker:
        with project.serving(*CELERY_BEAT) as log:
            wait_for(lambda: log() and broker.llen("celery") == 4, 60, "beat's job")
        with project.serving(*CELERY_WORKER) as log:
            wait_for(
                lambda: (
                    log() and len(project.jobctl("quarantine", "list", "--json").json["jobs"]) == 4
                ),
                60,
                "four parked jobs",
            )
    stranded = project.jobctl("quarantine", "list", "--json").json["jobs"]
    assert [(job["wire_name"], job["reason"]) for job in stranded] == [(OLD, "no-handler")] * 4
    runs = project.folder / "runs"
    assert runs.read_text() == ""
    assert project.jobctl("requeue", OLD, "--yes", "--json").json["requeued"] == 0

    project.write("config/contracts.py", ALIAS, "a")
    assert project.jobctl("decode", "--state", "quarantined,scheduled").code == 0
    with project.serving(*CELERY_WORKER) as log:
        wait_for(lambda: "ready." in log(), 60, "the worker")
        requeue = project.jobctl("requeue", OLD, "--yes", "--json")
        assert (requeue.code, requeue.json["requeued"]) == (0, 4), requeue.text
        wait_for(lambda: log().count("succeeded in") == 4, 60, "four runs")
        assert project.jobctl("requeue", OLD, "--yes", "--json").json["requeued"] == 0
    assert sorted(runs.read_text().split()) == ["1", "2", "3", "4"]
    assert project.jobctl("list", "--json").json["jobs"] == []

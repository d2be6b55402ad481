"""The recipe for Celery, in a real project with a worker and django-celery-beat."""

import redis

from tests.django.project import CELERY_BEAT, CELERY_WORKER, GUARDED_CELERY_APP, Project, needs
from tests.support.servers import wait_for

pytestmark = needs("django_celery_beat", "django_celery_results")

CONTRACTS = """
    import jobctl, pydantic

    registry = jobctl.Registry()

    @registry.payload("shop.tasks.charge", version=2)
    class Charge(pydantic.BaseModel):
        amount: int

    @registry.upcaster("shop.tasks.charge", 1)
    def _(old):
        return {"amount": (old.get("euros") or old["amount"]) * 100}
"""
TASKS = """
    from celery import shared_task
    from shop.models import Order

    @shared_task
    def charge(amount):
        with open("runs", "a") as runs:
            print(amount, file=runs)
"""
# The rows are overdue, so beat sends each once as it starts.
ACTIVITY = """
    import contextlib, datetime
    from django.core.management import call_command
    from django.db import transaction
    from django.utils import timezone
    from django_celery_beat.models import IntervalSchedule, PeriodicTask
    from shop.tasks import charge

    call_command("migrate", verbosity=0)
    daily = IntervalSchedule.objects.create(every=1, period="days")

    def row(name, **fields):
        long_ago = timezone.now() - datetime.timedelta(days=2)
        PeriodicTask.objects.create(
            name=name, task=charge.name, interval=daily, last_run_at=long_ago, **fields
        )

    row("old", kwargs='{"amount": 5}')
    row("renamed", kwargs='{"euros": 6}')
    row("current", kwargs='{"amount": 7}', headers='{"payload_version": 2}')

    with transaction.atomic():
        transaction.on_commit(lambda: charge.delay(8))
    with contextlib.suppress(KeyError), transaction.atomic():
        transaction.on_commit(lambda: charge.delay(9))
        raise KeyError
"""


def test_each_row_reaches_the_handler_in_the_current_version(tmp_path, redis_url):
    project = Project(
        tmp_path,
        *("django_celery_beat", "django_celery_results"),
        CELERY_BROKER_URL=redis_url,
        CELERY_RESULT_BACKEND="django-db",
        CELERY_BEAT_SCHEDULER="django_celery_beat.schedulers:DatabaseScheduler",
    )
    project.write("config/__init__.py", "from config.celery import app as celery_app")
    project.write("config/celery.py", GUARDED_CELERY_APP)
    project.write("config/contracts.py", CONTRACTS)
    project.write("shop/tasks.py", TASKS)
    project.execute(ACTIVITY)
    decoded = project.jobctl("decode", "--json")
    assert (decoded.code, decoded.json["schedules_checked"]) == (0, 3)

    with project.serving(*CELERY_BEAT) as log, redis.Redis.from_url(redis_url) as broker:
        wait_for(lambda: log() and broker.llen("celery") == 4, what="beat's jobs")
    with project.serving(*CELERY_WORKER) as log:
        wait_for(lambda: log().count("succeeded in") == 4, what="four runs")

    assert sorted((project.folder / "runs").read_text().split()) == ["500", "600", "7", "8"]

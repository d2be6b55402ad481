"""Finished jobs in a Django project's tables, and a beat scheduler with a model of its own."""

import shutil
from urllib.parse import urlsplit
from uuid import uuid4

import pytest

from tests.django.project import CELERY_APP, CELERY_WORKER, Project, findings, needs
from tests.django.test_celery_project import send
from tests.support.servers import wait_for

pytestmark = needs("django_celery_beat", "django_celery_results", "django_dramatiq")

TASKS = """
    from celery import current_app, shared_task

    @shared_task
    def charge(amount): ...

    @shared_task
    def long_text(text): ...

    @shared_task
    def looks_up():
        current_app.tasks["shop.absent"]

    @shared_task
    def own_mistake():
        (lambda: None)(wrong=1)

    @shared_task
    def run_job(path): ...
"""
SCHEDULED_JOB = """
    class ScheduledJob(models.Model):
        job_class = models.CharField(max_length=100)
        enabled = models.BooleanField(default=True)
"""
# As Nautobot's: no TaskResult, the task's id as its key, and JSON columns.
JOB_RESULT = """
    class Results(models.Manager):
        def store_result(self, task_id, **values):
            from django.utils.timezone import now

            kept = {each.name: values.get(each.name) for each in self.model._meta.fields[1:]}
            self.update_or_create(id=task_id, defaults=kept | {"date_done": now()})

    class JobResult(models.Model):
        id = models.UUIDField(primary_key=True)
        task_name, worker, status, traceback = (models.TextField(null=True) for _ in range(4))
        task_args, task_kwargs, result = (models.JSONField(null=True) for _ in range(3))
        date_done = models.DateTimeField(null=True)
        rows = Results()
"""
BACKENDS = """
    from django_celery_results.backends import DatabaseBackend
    from shop.models import JobResult, Order

    class Readable(DatabaseBackend):
        TaskModel = JobResult

        def encode_content(self, data):
            return "application/json", "utf-8", data

        def _get_extended_properties(self, request, traceback):
            is_secret = request.task.endswith("long_text")
            return {
                "task_name": request.task,
                "task_args": [] if is_secret else request.args,
                "task_kwargs": {} if is_secret else request.kwargs,
                "worker": request.hostname,
            }

    class Unreadable(DatabaseBackend):
        TaskModel = Order
"""
SCHEDULER = """
    from django_celery_beat.schedulers import DatabaseScheduler, ModelEntry
    from django_celery_beat.tzcrontab import TzAwareCrontab
    from shop.models import ScheduledJob

    class Entry(ModelEntry):
        def __init__(self, model, app=None):
            if model.job_class == "broken":
                ScheduledJob.objects.filter(pk=model.pk).update(enabled=False)
            self.task, self.args, self.kwargs = "shop.tasks.run_job", [model.job_class], {}
            self.options, self.schedule = {}, TzAwareCrontab(minute=0)

    class Scheduler(DatabaseScheduler):
        Model, Entry = ScheduledJob, Entry
"""


def make(folder, url):
    project = Project(folder, "django_celery_beat", "django_celery_results", CELERY_BROKER_URL=url)
    project.write("config/celery.py", CELERY_APP)
    project.write("config/__init__.py", "from config.celery import app")
    project.write("shop/tasks.py", TASKS)
    project.write("shop/models.py", SCHEDULED_JOB + JOB_RESULT, "a")
    project.write("shop/results.py", BACKENDS)
    return project


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    project = make(tmp_path_factory.mktemp("tables"), "memory://")
    assert project.manage("migrate", "--run-syncdb").code == 0
    return project.folder / "db.sqlite3"


@pytest.fixture
def project(tmp_path, redis_url, database):
    shutil.copy(database, tmp_path)
    return make(tmp_path, redis_url)


def run_all(project, calls):
    project.execute("\n".join(["from shop.tasks import *", *calls]))
    with project.serving(*CELERY_WORKER, "--pool=solo") as log:
        ends = ("succeeded in", "raised unexpected")
        wait_for(lambda: sum(map(log().count, ends)) == len(calls), what="the tasks to end")


def broken_by_deploy(project):
    steps = project.jobctl("preflight", "--ignore", "unseen", "--json").json["steps"]
    [recent] = [each for each in steps if each["step"] == "recent"]
    return sorted(each["wire_name"] for each in recent["findings"])


UNFIT = "current_app.send_task('shop.tasks.charge', kwargs={'sum': 1})"


@pytest.mark.parametrize("is_extended", [False, True])
def test_only_tasks_that_never_began_are_dropped(project, is_extended):
    project.set(CELERY_RESULT_BACKEND="django-db", CELERY_RESULT_EXTENDED=is_extended)
    # With neither setting, a task's own NotRegistered leaves the same row as a dropped task.
    project.set(CELERY_TASK_TRACK_STARTED=not is_extended)
    run_all(project, [UNFIT, UNFIT, "own_mistake.delay()", "looks_up.delay()"])
    assert project.jobctl("check", "--json").json["metrics"]["dropped"] == 2


def test_results_are_recent_traffic_with_their_arguments_or_without(project):
    project.set(CELERY_RESULT_BACKEND="django-db", CELERY_RESULT_EXTENDED=True)
    sent = [
        "charge.apply_async(kwargs={'amount': 5}, task_id='one')",
        "long_text.delay('x' * 5000)",
    ]
    run_all(project, sent)
    # A busy name does not push the others out of the sample.
    project.execute("""
        from django_celery_results.models import TaskResult as Row

        fields = Row.objects.values().get(task_id="one")
        fields |= {"id": None, "task_name": "shop.tasks.looks_up", "task_kwargs": '"{}"'}
        Row.objects.bulk_create(Row(**fields | {"task_id": n}) for n in range(1200))
    """)
    assert broken_by_deploy(project) == []
    assert project.jobctl("show", "one", "--json").json["job"]["state"] == "finished"
    counts = project.jobctl("status", "--state", "finished", "--json").json["counts"]
    assert sum(each["count"] for each in counts) == 1202

    project.write("shop/tasks.py", TASKS.replace("amount", "cents").replace("long_text", "text"))
    assert broken_by_deploy(project) == ["shop.tasks.charge", "shop.tasks.long_text"]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_results_in_a_model_of_the_applications_own_are_read(project, engine, request):
    if engine == "postgres":
        pytest.importorskip("psycopg", "3.1.8")  # which Django asks for
        url = urlsplit(request.getfixturevalue("postgres_url"))
        place = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "NAME": url.path[1:]}
        project.set(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **place}})
        assert project.manage("migrate", "--run-syncdb").code == 0
    project.set(CELERY_RESULT_BACKEND="shop.results:Readable")
    job_id = str(uuid4())
    charge = f"charge.apply_async(kwargs={{'amount': 5}}, task_id='{job_id}')"
    run_all(project, [charge, "long_text.delay('secret')"])
    assert broken_by_deploy(project) == []
    assert project.jobctl("show", job_id, "--json").json["job"]["state"] == "finished"
    assert "result_backend" not in project.jobctl("status").text

    project.write("shop/tasks.py", TASKS.replace("amount", "cents").replace("long_text", "text"))
    assert broken_by_deploy(project) == ["shop.tasks.charge", "shop.tasks.long_text"]

    run_all(project, [UNFIT])
    assert project.jobctl("check", "--json").json["metrics"]["dropped"] == 1


def test_results_in_a_model_that_cannot_be_read_are_a_doubt(project, redis_url):
    send(redis_url, "shop.tasks.charge", 1)
    project.set(CELERY_RESULT_BACKEND="shop.results:Unreadable")
    assert project.jobctl("manifest", "write").code == 0

    result = project.jobctl("preflight")

    assert (result.code, "shop.Order" in result.text) == (3, True), result.text
    assert project.jobctl("preflight", "--ignore", "recent").code == 0
    assert "result_backend" not in project.jobctl("status").text


def test_a_schedulers_own_model_is_read_and_never_written(project, redis_url):
    send(redis_url, "shop.tasks.charge", 1)
    project.write("shop/beat.py", SCHEDULER)
    project.set(CELERY_BEAT_SCHEDULER="shop.beat:Scheduler")
    add = "from shop.models import ScheduledJob; ScheduledJob.objects.create(job_class=%r)"
    project.execute(add % "ops.Backup")
    decoded = project.jobctl("decode", "--json")
    assert (decoded.code, decoded.json["schedules_checked"]) == (0, 1)
    [schedule] = project.jobctl("status", "--json").json["schedules"]
    assert schedule["spec"].startswith("<crontab: 0 * * * * (")
    project.write("shop/tasks.py", TASKS.replace("run_job", "run"))
    assert findings(project.jobctl("decode", "--json")) == {"shop.tasks.run_job": "no-handler"}

    project.write("shop/tasks.py", TASKS)
    project.execute(add % "broken")
    before = (project.folder / "db.sqlite3").read_bytes()
    for words in (["decode"], ["preflight"], ["drain-status", "shop.tasks.looks_up"]):
        result = project.jobctl(*words)
        assert (result.code, "shop.ScheduledJob" in result.text) == (3, True), result.text
    assert (project.folder / "db.sqlite3").read_bytes() == before


def test_django_dramatiqs_tasks_are_recent_traffic(tmp_path, redis_url):
    broker = {
        "BROKER": "dramatiq.brokers.redis.RedisBroker",
        "OPTIONS": {"url": redis_url},
        "MIDDLEWARE": ["django_dramatiq.middleware.AdminMiddleware"],
    }
    project = Project(tmp_path, "django_dramatiq", DRAMATIQ_BROKER=broker)
    actors = "import dramatiq\n@dramatiq.actor\ndef charge(amount): ..."
    project.write("shop/tasks.py", actors)
    job_id = project.execute("""
        import dramatiq
        from django.core.management import call_command
        from shop.tasks import charge

        call_command("migrate", verbosity=0)
        print(charge.send(amount=5).message_id)
        worker = dramatiq.Worker(charge.broker, worker_threads=1, worker_timeout=100)
        worker.start()
        charge.broker.join("default")
        worker.stop()
    """).strip()
    assert project.jobctl("show", job_id, "--json").json["job"]["state"] == "finished"
    assert broken_by_deploy(project) == []
    project.write("shop/tasks.py", actors.replace("amount", "cents"))
    assert broken_by_deploy(project) == ["charge"]

"""A Django project on Procrastinate."""

from tests.django.project import Project, findings, needs

pytestmark = needs("django")

TASKS = """
    from procrastinate.contrib.django import app
    from shop.models import Order

    @app.task(name="charge")
    def charge(amount): ...
"""


def test_the_app_and_its_database_come_from_the_settings(tmp_path, postgres, postgres_url):
    project = Project(tmp_path, "procrastinate.contrib.django", PROCRASTINATE_DATABASE_ALIAS="jobs")
    jobs = {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": postgres.port,
        "NAME": postgres_url.rpartition("/")[2],
        "USER": "postgres",
        "PASSWORD": "marker/#@ 1",
    }
    project.set(DATABASES=project.sqlite("db.sqlite3") | {"jobs": jobs})
    project.write("shop/tasks.py", TASKS)
    project.execute("""
        from django.core.management import call_command
        from procrastinate.contrib.django import app

        call_command("migrate", database="jobs", verbosity=0)
        for name in ("charge", "gone"):
            app.configure_task(name).defer(amount=1)
    """)
    for result in (
        project.jobctl("decode", "--json"),
        project.plain_jobctl("decode", "--json", "--registry", "procrastinate.contrib.django:app"),
    ):
        assert result.json["store"]["url"] == postgres_url
        assert (result.json["checked"], findings(result)) == (2, {"gone": "no-handler"})
        assert "marker" not in result.text

    project.set(PROCRASTINATE_DATABASE_ALIAS="default")
    assert "Django's database 'default' is SQLite" in project.jobctl("status").text

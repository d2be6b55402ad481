"""A Django project on django-dramatiq."""

from tests.django.project import Project, findings, needs

pytestmark = needs("django_dramatiq")

ACTOR = """
    import dramatiq
    from shop.models import Order

    @dramatiq.actor
    def {name}(amount): ...
"""


def test_the_broker_and_the_actors_are_those_of_rundramatiq(tmp_path, redis_url):
    project = Project(
        tmp_path,
        "django_dramatiq",
        DRAMATIQ_BROKER={
            "BROKER": "dramatiq.brokers.redis.RedisBroker",
            "OPTIONS": {"url": redis_url, "namespace": "shop"},
        },
        DRAMATIQ_IGNORED_MODULES=["shop.tasks.ignored"],
    )
    project.write("shop/tasks/__init__.py", "")
    for name in ("charge", "ignored"):
        project.write(f"shop/tasks/{name}.py", ACTOR.format(name=name))
    project.execute("""
        from shop.tasks import charge, ignored

        charge.charge.send(1), ignored.ignored.send(1)
    """)
    for result in (
        project.jobctl("decode", "--json"),
        project.plain_jobctl("decode", "--json", "--registry", "dramatiq.broker:global_broker"),
    ):
        assert result.json["store"] == {"system": "dramatiq", "url": redis_url, "namespace": "shop"}
        assert (result.json["checked"], findings(result)) == (2, {"ignored": "no-handler"})

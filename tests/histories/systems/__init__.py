from tests.histories.systems.attempts import Oban, River
from tests.histories.systems.bullmq import BullMQ
from tests.histories.systems.celery import Celery
from tests.histories.systems.django_tasks import DjangoTasks
from tests.histories.systems.dramatiq import Dramatiq
from tests.histories.systems.headgate import HeadgateOnPostgres, HeadgateOnRedis
from tests.histories.systems.procrastinate import Procrastinate
from tests.histories.systems.rq import Rq

SYSTEMS = (
    Celery,
    Rq,
    Dramatiq,
    Procrastinate,
    DjangoTasks,
    HeadgateOnRedis,
    HeadgateOnPostgres,
    BullMQ,
    River,
    Oban,
)

# Each system with whether it is guarded, by label.
SETUPS = {
    f"{system.name}{'-guarded' * guarded}": (system, guarded)
    for system in SYSTEMS
    for guarded in (False, True)
    if system.has_guard or not guarded
}

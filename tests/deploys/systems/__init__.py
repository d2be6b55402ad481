from tests.deploys.systems.bullmq import BullMQ
from tests.deploys.systems.celery import Celery
from tests.deploys.systems.django_tasks import DjangoTasks
from tests.deploys.systems.dramatiq import Dramatiq
from tests.deploys.systems.headgate import HeadgateOnPostgres, HeadgateOnRedis
from tests.deploys.systems.oban import Oban
from tests.deploys.systems.procrastinate import Procrastinate
from tests.deploys.systems.river import River
from tests.deploys.systems.rq import Rq

_GUARDED = (Celery, Rq, Dramatiq, Procrastinate)
_OTHERS = (DjangoTasks, BullMQ, River, Oban, HeadgateOnRedis, HeadgateOnPostgres)

# Each system with whether it is guarded, by label.
SETUPS = {system.name: (system, False) for system in _GUARDED + _OTHERS}
SETUPS |= {f"{system.name}-guarded": (system, True) for system in _GUARDED}

from tests.deploys.systems.python_app import PythonSystem
from tests.support import django_tasks as library

library.import_django()


class DjangoTasks(PythonSystem):
    name = "django-tasks"
    engine = "postgres"
    app = "sales"
    set_up = f"""
import {library.FRAMEWORK} as framework

from tests.support.django_tasks import set_up

set_up(URL)


def task(name):
    return framework.task
"""

    @classmethod
    def migrate(cls, url):
        library.in_a_fork(library.migration_statements, url, None)

    def produce(self, sales, handler, args, kwargs):
        handler.enqueue(*args, **kwargs)

    def work(self, sales):
        library.db_worker("--interval=0.1")

    def is_busy(self):
        return self.sql(f"SELECT FROM {library.JOBS} WHERE status IN ('READY', 'RUNNING')")

    def prune(self):
        self.sql(f"DELETE FROM {library.JOBS} WHERE status = 'SUCCESSFUL'")

from datetime import timedelta

from tests.histories.systems.base import System
from tests.support import django_tasks as library


class DjangoTasks(System):
    name = "django-tasks"
    engine = "postgres"
    has_guard = False
    registry = "shop"

    def prepare(self):
        library.in_a_fork(library.migration_statements, self.url, None)

    def build(self, handlers, scheduled):
        library.set_up(self.url)
        return {name: library.define(name, handler) for name, handler in handlers.items()}

    def work(self):
        self.is_up()
        library.db_worker("--interval=0.2")

    def give_up_on(self, worker_id):
        """Nothing does: its job stays running."""

    def enqueue(self, name, **options):
        from django.db import connection

        connection.close()  # the server may have been restarted
        return self.app[name].using(**options).enqueue()

    def delay(self, name, seconds):
        from django.utils import timezone

        return self.enqueue(name, run_after=timezone.now() + timedelta(seconds=seconds))

"""Django Tasks, with the database backend of django-tasks-db."""

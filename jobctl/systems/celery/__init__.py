"""Celery, on a Redis broker. Its namespace is `global_keyprefix`, which is usually empty."""

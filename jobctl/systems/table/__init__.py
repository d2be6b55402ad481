"""An application's own jobs table, on Postgres or SQLite.

Its namespace is the Postgres schema. On SQLite it is `main`, or the prefix in `PREFIX_jobs`.
"""

"""Headgate. Its namespace is the schema on Postgres, and the key prefix on Redis."""

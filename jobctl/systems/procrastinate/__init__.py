"""Procrastinate, on Postgres. Its namespace is the schema that holds its tables."""

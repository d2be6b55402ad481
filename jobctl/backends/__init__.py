"""Connections that adapters share: one for SQL databases, one for Redis."""

"""Readers of stored bytes. They treat the store as data, never as code."""

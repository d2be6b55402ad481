"""Reads and writes stored bytes and files, always as data and never as code."""

"""Parses the command line, calls an operation and renders its answer."""

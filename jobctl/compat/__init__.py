"""Checks that new code can read old payloads, by manifests and fixtures."""

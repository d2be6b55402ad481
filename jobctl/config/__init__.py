"""Turns flags, the environment and the settings file into a store and a registry."""

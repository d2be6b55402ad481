"""Describes an application's handlers and payload types, and checks jobs against them."""

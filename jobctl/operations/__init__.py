"""The rules of each command, written once for every queue system."""

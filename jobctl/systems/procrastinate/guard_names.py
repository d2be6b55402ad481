"""The tables that the guard writes beside Procrastinate's own, and the store reads."""

GUARD_TABLE, TRAFFIC_TABLE, PARKED_TABLE = "jobctl_guard", "jobctl_traffic", "jobctl_parked"

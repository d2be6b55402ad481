"""BullMQ 5 and 6 on Redis."""

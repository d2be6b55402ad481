"""River, the Go queue on Postgres."""

"""BackWave. Its namespace is the schema on Postgres, and the table prefix on SQLite."""

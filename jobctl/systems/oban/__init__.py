"""Oban on Postgres, in the schemas of its Elixir original and of its Python port."""

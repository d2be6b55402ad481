"""A folder of JSON Schema files as a registry, for workers in any language."""

"""What runs in CI: manifests, their comparison, and fixtures."""

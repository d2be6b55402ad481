"""Put "jobctl.django" in INSTALLED_APPS for `manage.py jobctl`. It has no models and no hooks."""

from django.apps import AppConfig


class JobctlConfig(AppConfig):  # type: ignore[misc]
    name = "jobctl.django"
    label = "jobctl"

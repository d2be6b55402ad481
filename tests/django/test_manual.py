"""Each recipe in the manual is made of lines that a test runs."""

from pathlib import Path

import pytest

from tests.support.manual import code_blocks

TESTED_IN = {
    "Celery": "project.py",
    "django-rq": "test_rq_guard.py",
    "django-dramatiq": "test_dramatiq_guard.py",
    "Procrastinate": "test_procrastinate_guard.py",
}


@pytest.mark.parametrize(("heading", "file"), TESTED_IN.items())
def test_a_recipe_is_the_tested_one(heading, file):
    code = "".join(code_blocks("django.md", "python", heading))
    lines = {line.strip() for line in code.splitlines() if line and not line.startswith("#")}
    tested = Path(__file__).with_name(file).read_text().replace("{{", "{").replace("}}", "}")

    assert lines
    assert lines <= {line.strip() for line in tested.splitlines()}

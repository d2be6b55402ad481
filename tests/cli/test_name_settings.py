"""The `[names]` tables, and the two forms of a dispatcher's job."""

from pathlib import Path

import pytest

from jobctl.backends.dispatch_conversion import Dispatchers
from jobctl.common.name_rules import Rules
from jobctl.config.name_settings import parse_names
from jobctl.config.settings import load_settings
from jobctl.errors import UsageError
from jobctl.model import Call, Job, Verdict


def load(text, **flags):
    Path("jobctl.toml").write_text(text)
    return load_settings(flags)


def test_a_name_outranks_patterns_and_a_profile_is_laid_over_both():
    text = """
        [names."a.run"]
        dispatch = "job.name"
        [names."a.*"]
        dispatch = 0
        allow = "Unchecked"
        [profiles.live.names."a.run"]
        exact = true
    """
    allow = {Verdict.UNCHECKED}
    assert load(text).rules_for("a.run") == Rules(("job", "name"), allow, False)
    assert load(text, profile="live").rules_for("a.run") == Rules(("job", "name"), allow, True)
    assert load(text).rules_for("a.other") == Rules(("0",), allow, False)
    assert load(text).rules_for("b") == Rules()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('[names.a.b]\ndispatch = "0"', 'needs quotes around the name: [names."a.b"]'),
        ('[names]\ndispatch = "0"', "must be in a table"),
        ('[names.a]\ndispach = "0"', "Did you mean 'dispatch'?"),
        ("[names.a]\ndispatch = true", "must be a payload path"),
        ('[names.a]\ndispatch = "a..b"', "is not a path"),
        ('[names.a]\nallow = ["all"]', "is not one of"),
        ('[names.a]\nexact = "no"', "true or false"),
    ],
)
def test_a_wrong_table_says_how_to_write_it(text, advice):
    with pytest.raises(UsageError) as error:
        load(text)
    assert advice in str(error.value)


@pytest.mark.parametrize(
    ("path", "stored", "rest"),
    [
        ("1", Call([7, "x", 8], {"k": 1}), ([7, 8], {"k": 1})),
        ("job", Call([{"k": 1}], {"job": "x"}), ([{"k": 1}], {})),
        ("job", Call([{"job": "x", "k": 1}], {}), ([{"k": 1}], {})),
        ("job.name", Call([], {"job": {"name": "x", "k": 1}}), ([], {"job": {"k": 1}})),
        ("job", b'{"k": 1.10, "job": "x"}', b'{"k": 1.10}'),
        ("0", b'["x", 1]', b"[1]"),
    ],
)
def test_the_inner_form_has_the_other_arguments_and_converts_back(path, stored, rest):
    dispatchers = Dispatchers(parse_names({"run": {"dispatch": path}}))
    job = Job.bare("run", 1, stored)
    inner = dispatchers.inner(job)
    body = inner.body if isinstance(rest, bytes) else (inner.body.args, inner.body.kwargs)
    assert (inner.wire_name, inner.via, body) == ("x", "run", rest)
    assert dispatchers.stored(inner) == job


@pytest.mark.parametrize(
    "body",
    [None, b"{", b"3", Call([], {"0": "x"}), Call([""], {}), Call([1], {}), Call(["x"], {}, 0)],
)
def test_a_job_with_no_name_at_the_path_keeps_its_stored_name(body):
    job = Job.bare("run", 1, body)
    assert Dispatchers(parse_names({"run": {"dispatch": "0"}})).inner(job) is job

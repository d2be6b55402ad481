"""The Redis connection string that Azure hands out, given in place of a URL."""

import pytest

from jobctl.backends.address import parse_address
from tests.support.command import jobctl

AZURE = "cache.invalid:6380,password=marker+a/b=,ssl=True,abortConnect=False"


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (AZURE, "rediss://:***@cache.invalid:6380/0"),
        (f"redis://{AZURE}", "rediss://:***@cache.invalid:6380/0"),
        ("c.invalid, SSL=true, Password=mar,marker@x:1", "rediss://:***@c.invalid:6380/0"),
        ("c.invalid,user=marker,password=x,defaultDatabase=2", "redis://USER:***@c.invalid:6379/2"),
        ("a.invalid:7000,b.invalid:7000,abortConnect=false", "redis://a.invalid:7000/0"),
    ],
)
def test_the_equivalent_url_is_shown_without_the_secret(text, url):
    result = jobctl("status", "--url", text)

    assert result.code == 2
    assert url in result.text.split()
    assert "marker" not in result.text
    assert parse_address(url).engine == "redis"


@pytest.mark.parametrize(
    "words",
    [
        ["check", "--url", AZURE, "--json"],
        ["doctor", "--url", AZURE],
        ["manifest", "check", "--url", AZURE],
        ["check", AZURE],
        ["show", AZURE],
        ["doctor", AZURE],
        [AZURE],
    ],
)
def test_the_secret_is_in_no_output(queue, registry, words):
    result = jobctl(*words)

    assert result.code
    assert "marker" not in result.text

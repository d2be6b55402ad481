import traceback

import pytest

from jobctl.formats.tracebacks import read_traceback


def stored(action):
    try:
        action()
    except Exception:
        return read_traceback(traceback.format_exc())
    raise AssertionError("nothing was raised")


def fail(error, cause=None):
    raise error from cause


def handler(a, /, b, *, c=1):
    return len(a)


def test_a_chain_is_read_causes_first():
    cause, last = stored(lambda: fail(ValueError("two\nlines"), KeyError("k")))
    assert (cause.frames, cause.message) == ((), "KeyError: 'k'")
    assert [frame.function for frame in last.frames] == ["stored", "<lambda>", "fail"]
    assert last.message == "ValueError: two\nlines"


def test_a_quoted_traceback_stays_in_the_message():
    quoted = 'Traceback (most recent call last):\n  File "x.py", line 1, in remote\nOSError'
    [raised] = stored(lambda: fail(RuntimeError(f"remote:\n{quoted}")))
    assert raised.frames[-1].function == "fail"
    assert raised.message.endswith(quoted)


def test_a_group_has_its_own_frames_and_message():
    [raised] = stored(lambda: fail(ExceptionGroup("both", [OSError(), KeyError()])))
    assert raised.frames[-1].function == "fail"
    assert raised.message == "ExceptionGroup: both (2 sub-exceptions)"


def test_other_text_is_a_message():
    assert read_traceback("Killed\r\n") == [((), "Killed")]


@pytest.mark.parametrize(
    ("args", "kwargs", "binding"),
    [
        ((), {}, True),
        ((1, 2, 3), {}, True),
        ((1, 2), {"d": 1}, True),
        ((1, 2), {"b": 1}, True),
        ((), {"a": 1, "b": 1}, True),
        ((1, 2), {}, False),
    ],
)
def test_binding_errors_are_told_from_other_type_errors(args, kwargs, binding):
    [raised] = stored(lambda: handler(*args, **kwargs))
    assert raised.is_binding_error is binding

import collections
import pickle
import random
import sys
import tracemalloc
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, lossless_pickle
from jobctl.formats.pickles import load_pickle
from jobctl.model import Opaque, Unreadable, Verdict

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
SHARED = ["shared"]
RICH = {
    "naive": datetime.fromisoformat("2026-01-02T03:04:05.000006"),
    "utc": datetime(2026, 1, 2, tzinfo=UTC),
    "offset": datetime(2026, 1, 2, tzinfo=timezone(timedelta(hours=-5))),
    "zone": datetime(2026, 7, 2, tzinfo=ZoneInfo("Europe/Paris")),
    "others": (date(2026, 1, 2), time(3, 4), timedelta(3, 4), UUID(int=7), Decimal("1.10")),
    "sets": [{1, 2}, frozenset("a"), b"", b"\xff\x00", 10**40, -1.5, None, True],
    "ordered": collections.OrderedDict(a=1),
    "twice": [SHARED, SHARED],
}


class Account:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_dates_uuids_and_decimals_are_read(protocol):
    assert load_pickle(pickle.dumps(RICH, protocol)) == (RICH, False)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    ),
    st.sampled_from(PROTOCOLS),
)
def test_plain_values_come_back(value, protocol):
    assert load_pickle(pickle.dumps(value, protocol)) == (value, False)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_other_objects_are_opaque(protocol):
    value, has_opaque = load_pickle(pickle.dumps({"to": [Account()], "n": 1}, protocol))
    assert value == {"to": [Opaque(f"{__name__}.Account")], "n": 1}
    assert has_opaque


def test_nothing_named_is_imported_or_called(tmp_path):
    (tmp_path / "named.py").write_text("def call(): pass")
    sys.path.insert(0, str(tmp_path))
    assert load_pickle(b"cnamed\ncall\n)R.") == (Opaque("named.call"), True)
    assert load_pickle(b"cos\nmkdir\n(Vmade\ntR.") == (Opaque("os.mkdir"), True)
    assert "named" not in sys.modules
    assert not (tmp_path / "made").exists()


def doubled(times=60):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


def circular():
    value = []
    value.append(value)
    return value


PAST_LIMITS = {
    "circular": pickle.dumps(circular()),
    "shared": pickle.dumps(doubled()),
    "shared-key": b"\x80\x04})" + b"2\x86" * 60 + b"Ns.",
    "deep-key": b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.",
    "deep": b"\x80\x04" + b"]" * 300 + b"a" * 299 + b".",
    "shared-text": pickle.dumps(["x" * 10**6] * 1000),
    "collisions": b"(" + b"".join(b"L%d\nN" % (n * (2**61 - 1)) for n in range(5000)) + b"d.",
}


@pytest.mark.parametrize("kind", PAST_LIMITS)
def test_structures_past_the_limits_are_unchecked(kind):
    assert load_pickle(PAST_LIMITS[kind])[0].verdict is Verdict.UNCHECKED


@pytest.mark.parametrize("data", [b"", b".", b"\x80\x05", b"B\xff\xff\xff\x7f.", b"h\x01."])
def test_broken_pickles_are_undecodable(data):
    assert load_pickle(data)[0].verdict is Verdict.UNDECODABLE


def test_sizes_in_a_pickle_allocate_nothing():
    load_pickle(b"N.")
    tracemalloc.start()
    try:
        assert load_pickle(b"\x80\x04Nr\xff\xff\xff\x7f.") == (None, False)
        assert load_pickle(b"\x80\x03cbuiltins\nbytes\nJ\xff\xff\xff\x7f\x85R.")[1]
        assert isinstance(load_pickle(b"\x80\x04\x95" + b"\x7f" * 8 + b"N.")[0], Unreadable)
        assert isinstance(load_pickle(b"\x80\x05\x96\xff\xff\xff\x7f\0\0\0\0.")[0], Unreadable)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damaged_pickles_give_a_value_or_a_verdict():
    chance = random.Random(1)
    values = (RICH, [Account()], ("tasks.f", None, (1,), {"to": "a"}))
    seeds = [pickle.dumps(value, protocol) for value in values for protocol in PROTOCOLS]
    outcomes = collections.Counter()
    for _ in range(6000):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 2)] = chance.randbytes(chance.randint(0, 2))
        value, _ = load_pickle(bytes(data))
        assert "_Node(" not in repr(value)
        outcomes[isinstance(value, Unreadable)] += 1
    assert min(outcomes[True], outcomes[False]) > 100


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_pickle_is_written_back_with_every_value_as_it_was(protocol):
    value = {
        **RICH,
        "folded": datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
        "named": time(1, tzinfo=timezone(timedelta(hours=1), "CET")),
        "numbers": [-0.0, float("nan"), Decimal("-0E+3"), 10**400, True, 1, 1.0],
        "safe": UUID(int=1, is_safe=SafeUUID.safe),
        (1, b"key"): "\udc80",
    }
    stored = pickle.dumps(value, protocol)

    written = lossless_pickle.dumps(lossless_pickle.loads(stored), stored)

    assert written[:2] == stored[:2]
    assert repr(pickle.loads(written)) == repr(pickle.loads(stored))
    assert pickle.loads(written)["safe"].is_safe is SafeUUID.safe


def with_attribute():
    mapping = collections.OrderedDict(a=1)
    mapping.note = "kept"
    return mapping


@pytest.mark.parametrize(
    "stored",
    [
        pickle.dumps([Account()]),
        pickle.dumps(with_attribute()),
        pickle.dumps(collections.Counter("a")),
        pickle.dumps(circular()),
        pickle.dumps("text", 2),
        b"\x80\x04cpytz\n_UTC\n)R.",
        b"\x80\x04]",
    ],
)
def test_a_pickle_that_would_come_back_changed_is_refused(stored):
    with pytest.raises(NotEditable):
        lossless_pickle.loads(stored)


def test_only_what_can_be_read_again_is_written():
    like = pickle.dumps(None)
    assert type(pickle.loads(lossless_pickle.dumps(lossless_json.loads("1.50"), like))) is float
    with pytest.raises(NotEditable, match="Account"):
        lossless_pickle.dumps({"to": [Account()]}, like)

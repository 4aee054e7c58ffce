"""What the records of `packed_attention` and `write_rows` leave out: pages, and bad values."""

import re

import numpy as np
import pytest

from opserve_kernels import OpError, run
from tests.ops.accuracy import assert_same_bits

_random = np.random.default_rng(0)
GIVEN = {name: _random.standard_normal((8, 2, 4), "f4") for name in ("query", "key", "value")}
GIVEN |= {"offsets": np.array([0, 3, 8])}
PAGED = {"page_size": 2}
PAGES = np.array([[2, 0, -1], [1, 3, 0]])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_paged_cache_of_any_width_gives_the_bits_of_its_rows_in_order(dtype):
    cache = {name: GIVEN[name].astype(dtype) for name in ("key", "value")}
    in_order = {name: x[[4, 5, 0, 2, 3, 6, 7, 0]].astype("f4") for name, x in cache.items()}
    paged = run("packed_attention", GIVEN | cache | {"pages": PAGES.astype("i4")}, PAGED)
    assert_same_bits(paged, run("packed_attention", GIVEN | in_order))


@pytest.mark.parametrize("op", ["packed_attention", "packed_attention_grad"])
@pytest.mark.parametrize(
    ("changed", "attrs", "message"),
    [
        ({"offsets": [-1, 3, 8]}, {}, "offsets: expected rows in [0, 9), got -1 at [0]"),
        ({"offsets": [0, 3, 9]}, {}, "offsets: expected rows in [0, 9), got 9 at [2]"),
        ({"offsets": [0, 5, 3]}, {}, "offsets: expected lengths in [0, 9), got -2 at [1]"),
        ({"offsets": [0, 5, 3], "key_offsets": [0, 1, 2]}, {}, " offsets: expected lengths in"),
        ({}, {"max_length": 4}, "offsets: expected lengths in [0, 5), got 5 at [1]"),
        ({"key_offsets": [0, 3, 2**63 - 1]}, {}, "key_offsets: expected rows in [0, 9), got 92"),
        ({"key_offsets": [4, 3, 8]}, {}, "key_offsets: expected lengths in [0, 9), got -1 at [0]"),
    ],
)
def test_bad_offsets_are_refused(op, changed, attrs, message):
    upstream = {"out_grad": GIVEN["query"]} if op.endswith("_grad") else {}
    with pytest.raises(OpError, match=re.escape(message)):
        run(op, GIVEN | upstream | {name: np.array(x) for name, x in changed.items()}, attrs)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"key_offsets": [0, 5, 6]}, "pages: expected indices in [0, 4), got -1 at [0, 2]"),
        ({"pages": [[2, 0, 9], [1, 4, 0]]}, "pages: expected indices in [0, 4), got 4 at [1, 1]"),
        ({"key_offsets": [0, 1, 8]}, "key_offsets: expected lengths in [0, 7), got 7 at [1]"),
    ],
)
def test_a_page_that_is_used_must_exist(changed, message):
    given = GIVEN | {"pages": PAGES} | {name: np.array(x) for name, x in changed.items()}
    with pytest.raises(OpError, match=re.escape(message)):
        run("packed_attention", given, PAGED)


def test_pages_have_no_gradient():
    with pytest.raises(OpError, match="pages has no gradient"):
        run("packed_attention_grad", GIVEN | {"pages": PAGES, "out_grad": GIVEN["query"]}, PAGED)


@pytest.mark.parametrize("place", [-2, 8])
def test_a_row_outside_the_cache_is_refused(place):
    given = {"x": GIVEN["key"], "index": np.array([-1, place]), "rows": GIVEN["value"][:2]}
    with pytest.raises(OpError, match=re.escape(f"in [0, 8) or -1, got {place} at [1]")):
        run("write_rows", given)

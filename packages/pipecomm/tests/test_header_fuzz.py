"""Whatever a header holds, it is refused by its sender's name, or can be received.

`nox -s fuzz` draws many more examples, and new ones each time.
"""

import json
import math
import os

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipecomm import _layout

MANY = int(os.environ.get("FAKEPG_FUZZ", 0))
fuzz = settings(max_examples=MANY or 300, derandomize=not MANY, deadline=None, database=None)

COUNTS = st.integers(0, 3) | st.sampled_from([-1, 2**31, 2**62, 2**63, 0.5, math.nan, True, None])
KINDS = st.sampled_from(["tensor", "list", "tuple", "dict", "int", "str", "NoneType", "bytes"])
TREES = st.recursive(
    st.just(["tensor"]) | st.tuples(KINDS, COUNTS | st.text(max_size=2)),
    lambda trees: st.builds(lambda kind, items: [kind, *items], KINDS, st.lists(trees, max_size=3)),
    max_leaves=5,
)
DTYPES = st.sampled_from([*_layout._DTYPES, "float", 3])
SPECS = st.tuples(st.lists(COUNTS, max_size=3), DTYPES, COUNTS)
LAYOUTS = st.tuples(TREES, st.lists(SPECS, max_size=2)) | st.tuples(
    st.just(["tensor"]), st.tuples(SPECS)
)
HEADERS = st.tuples(st.just(1) | COUNTS, st.lists(LAYOUTS, max_size=2), COUNTS, st.just(1) | COUNTS)


@fuzz
@given(HEADERS.map(lambda header: json.dumps(header).encode()) | st.binary())
def test_any_header(text):
    padded = bytearray(text.ljust(_layout.HEADER_BYTES)[: _layout.HEADER_BYTES])
    try:
        header, refusal = _layout.decode(torch.frombuffer(padded, dtype=torch.uint8), 7), None
    except RuntimeError as error:
        refusal = str(error)
    if refusal is not None:
        assert "rank 7" in refusal
        return
    for tree, specs in header.sends:
        made = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype, _ in specs]
        for tensor, spec in zip(made, specs, strict=True):
            tensor.requires_grad_(spec.requires_grad)
        assert len(_layout.flatten(_layout.build(tree, made))[1]) == len(specs)

import operator_sweep
import pytest
import torch

import fakepg

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")

# docs/cuda.md gives these too.
EXCEPTIONS = {
    "sparse.mm.reduce": "CUDA has no kernel for it",
    "nn.functional.scaled_dot_product_attention": "CUDA's choice of kernel rounds differently",
    "nn.functional.layer_norm": "CUDA keeps the statistics of 16-bit floats in float32",
    "native_layer_norm": "the same",
    "renorm": "the CPU's gradient of a complex infinity norm is NaN",
}
ONLY_FOR = {"layer_norm": (torch.bfloat16, torch.float16), "renorm": (torch.complex64,)}
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
    torch.int64,
    torch.bool,
]


@pytest.mark.parametrize(
    ("dtype", "most_samples"),
    [(torch.float32, 3), *(pytest.param(each, None, marks=pytest.mark.slow) for each in DTYPES)],
    ids=str,
)
def test_the_samples_of_op_db_give_the_hosts_values(dtype, most_samples):
    ((agreeing, differing),) = fakepg.spawn(
        operator_sweep.sweep, 1, (dtype, most_samples), cuda=True
    )
    print(f"{agreeing} samples agree, and some of {[*differing]} do not")
    excused = [
        name
        for name in EXCEPTIONS
        if all(dtype in dtypes for end, dtypes in ONLY_FOR.items() if name.endswith(end))
    ]
    assert {name: why for name, why in differing.items() if name not in excused} == {}
    assert agreeing > 1000

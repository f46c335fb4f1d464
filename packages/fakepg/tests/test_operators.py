import operator_samples
import pytest
import torch

import fakepg

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")

NOT_ON_CUDA = ("sparse.mm.reduce", "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu")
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
        operator_samples.sweep, 1, (dtype, most_samples), cuda=True
    )
    print(f"{agreeing} samples agree, and some of {[*differing]} do not")
    if dtype.is_complex:
        differing.pop("renorm", None)  # The CPU's gradient of the infinity norm is NaN.
    assert {name: why for name, why in differing.items() if name not in NOT_ON_CUDA} == {}
    assert agreeing > 1000

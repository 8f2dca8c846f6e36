import math

import pytest
import torch

from ckptfast import StateMismatchError
from ckptfast.overflow import check_cast


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (torch.tensor([1.0, 1e5]), torch.float16),
        (torch.tensor([math.nan, math.inf, -65520.0]), torch.float16),
        (torch.tensor([1e5]).bfloat16(), torch.float16),
        (torch.tensor(torch.finfo(torch.float32).min), torch.bfloat16),
        (torch.tensor([1e300], dtype=torch.float64), torch.float32),
        (torch.tensor([1e300j], dtype=torch.complex128).conj(), torch.complex64),
        (torch.tensor([100_000]), torch.float16),
        (torch.tensor([1e5]), torch.float8_e5m2),
    ],
)
def test_a_cast_that_overflows_is_refused(values, dtype):
    with pytest.raises(StateMismatchError, match=r"'a/w' holds .* too large .* Try this\.$"):
        check_cast(values, dtype, ("a", "w"), "Try this.")


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (torch.tensor([65519.0, -65519.0, 1e-30]), torch.float16),
        (torch.tensor([math.nan, math.inf, -math.inf, 1.0]), torch.float16),
        (torch.tensor([1e5]), torch.bfloat16),
        (torch.tensor([1.0]).to(torch.float8_e5m2), torch.float8_e4m3fn),
        (torch.tensor([True]), torch.float16),
        (torch.empty(0), torch.float16),
    ],
)
def test_rounding_and_values_that_were_not_finite_pass(values, dtype):
    check_cast(values, dtype, ("w",), "")

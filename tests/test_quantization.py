"""int8 products against float32 ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from espnet_ext.common.compute import Compute, FrozenLinear
from espnet_ext.tokenizers.encoders.options import EncoderOptions
from espnet_ext.tokenizers.encoders.pool import EncoderPool

pytestmark = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
INT8 = Compute(torch.device("cpu"), torch.float32, int8=True)


@given(st.integers(0, 10_000), st.integers(1, 70))
def test_a_product_is_close_despite_outliers_and_a_row_depends_on_no_other(seed, row_count):
    torch.manual_seed(seed)
    weight, bias, x = torch.randn(300, 512), torch.randn(300), torch.randn(row_count + 2, 512) + 3
    x[:, 7] *= 30
    x[-1], x[-2] = 0, 1e4 * x[-2]
    linear, expected = FrozenLinear(weight, bias, INT8), x @ weight.T + bias
    assert linear.quantized is not None
    assert ((linear(x) - expected).norm(dim=1) < 0.025 * expected.norm(dim=1)).all()
    assert torch.equal(linear(x[:1]), linear(x)[:1])


def test_values_that_are_not_finite_stay_so():
    x = torch.randn(3, 256)
    x[0, 0], x[1, 5] = torch.nan, torch.inf
    assert FrozenLinear(torch.randn(256, 256), None, INT8)(x).isfinite().any(1).tolist() == [False, False, True]


def test_only_automatic_precision_quantizes():
    automatic = Compute.choose("cpu")
    assert automatic.int8 == (automatic.dtype == torch.float32)
    assert not Compute.choose("cpu", "fp32").int8


@torch.inference_mode()
def test_a_real_encoder_stays_close_and_gives_the_same_features_on_any_number_of_cores(speech):
    options, threads = (
        EncoderOptions(checkpoint="openai/whisper-tiny", layer=1, pad_to_window=False),
        torch.get_num_threads(),
    )
    quantized, exact = (EncoderPool(compute).layer(options) for compute in (INT8, Compute.choose("cpu", "fp32")))
    features = quantized(speech)
    assert 0 < (features - exact(speech)).norm() < 0.1 * features.norm()
    torch.set_num_threads(1)
    try:
        assert torch.equal(quantized(speech.copy()), features)
    finally:
        torch.set_num_threads(threads)

"""The devices that run the fused kernels: a GPU, or Triton's interpreter on the CPU."""

import os
from dataclasses import replace
from importlib.util import find_spec

import pytest

from espnet_ext.common.compute import Compute

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") is not None
FUSED_DEVICES = [
    pytest.param("interpreter", marks=pytest.mark.skipif(not _IS_INTERPRETED, reason="needs TRITON_INTERPRET=1")),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def choose_compute(device, precision):
    """Half precision means the fused kernels, except on "cpu" and "cuda_unfused"."""
    compute = Compute.choose({"interpreter": "cpu", "cuda_unfused": "cuda"}.get(device, device), precision)
    return replace(compute, fused_kernels=device in ("interpreter", "cuda") and precision != "fp32")

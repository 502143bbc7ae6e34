"""Runs a kernel on the GPUs, and explains a failure with the command that fixes it."""

import shlex
import sys
import warnings
from functools import cache
from pathlib import Path

import torch

from espnet_ext.common.errors import UserError
from espnet_ext.common.gpus import TORCH_BUILDS, choose_torch_build, list_gpu_models


@cache
def check_gpus(gpu_count: int) -> None:
    """Raises UserError unless the first `gpu_count` GPUs exist and each runs an elementwise and a cuBLAS kernel."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The error message replaces torch's own warnings.
            torch.cuda.init()
            if (visible_count := torch.cuda.device_count()) < gpu_count:
                raise UserError(f"--ngpu is {gpu_count}, but the job's GPU count is {visible_count}: lower --ngpu")
            for index in range(gpu_count):
                matrix = torch.ones(8, 8, device=f"cuda:{index}")
                (matrix @ matrix).sum().item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:  # A CPU build asserts.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"torch {torch.__version__} can't run a GPU kernel ({cause})\n{_diagnose_failure()}\n"
            "To run on the CPU instead, pass --ngpu 0."
        ) from error


def _diagnose_failure() -> str:
    if not (gpus := list_gpu_models()):
        return "nvidia-smi lists no usable GPU on this host. Check the driver, and cuda_cmd in cmd.sh."
    try:
        required = choose_torch_build(gpus)
    except UserError as error:
        return f"Driver or architecture mismatch: {error}."
    cuda_version = torch.version.cuda
    if cuda_version is None:
        mismatch = f"This torch build has no CUDA support, and the host has {gpus[0]}"
    else:
        # Builds of one CUDA major version share their driver requirement.
        installed = next((b for b in TORCH_BUILDS if b.backend.startswith(f"cu{cuda_version[:2]}")), required)
        if unsupported := [gpu for gpu in gpus if not _has_kernels_for(gpu.compute_capability)]:
            mismatch = f"Architecture mismatch: this CUDA {cuda_version} build has no kernels for {unsupported[0]}"
        elif gpus[0].driver_major < installed.min_driver:
            mismatch = (
                f"Driver mismatch: this CUDA {cuda_version} build needs driver {installed.min_driver} or later, "
                f"and the host has {gpus[0]}"
            )
        else:
            return f"The build supports {gpus[0]}. Check CUDA_VISIBLE_DEVICES, and other processes in nvidia-smi."
    return f"{mismatch}. Install a build that runs on it:\n  {_format_install_command(required.backend)}"


def _has_kernels_for(compute_capability: float) -> bool:
    """Machine code runs on later minor versions of its architecture, and PTX on every later architecture."""
    # torch.cuda.get_arch_list() is empty when the driver is too old.
    device = round(compute_capability * 10)
    for flag in (torch._C._cuda_getArchFlags() or "").split():
        kind, _, version = flag.partition("_")
        compiled = int(version.rstrip("af"))
        if compiled <= device and (kind == "compute" or compiled // 10 == device // 10):
            return True
    return False


def _format_install_command(backend: str) -> str:
    if (installer := Path(sys.prefix).with_name("install.sh")).is_file():
        return f"TORCH_BACKEND={backend} {shlex.quote(str(installer))}"
    return (
        f"pip install uv && uv pip install --python {shlex.quote(sys.executable)} --torch-backend {backend} "
        f"--reinstall-package torch --reinstall-package torchaudio torch=={torch.__version__.partition('+')[0]} "
        "'torchaudio==2.11.*'"
    )

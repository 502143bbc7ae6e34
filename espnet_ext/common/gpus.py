"""The machine's GPUs as nvidia-smi lists them, and the torch build that runs on them.

tools/install.sh runs this module before any dependency is installed, so it imports only the standard library.
"""

import csv
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from espnet_ext.common.errors import UserError


class Device(NamedTuple):
    """A GPU or a MIG instance. `identifier` is its entry in CUDA_VISIBLE_DEVICES."""

    identifier: str
    uuid: str


class GpuModel(NamedTuple):
    name: str
    compute_capability: float
    driver_version: str

    @property
    def driver_major(self) -> int:
        return int(self.driver_version.split(".")[0])

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability}, driver {self.driver_version})"


class TorchBuild(NamedTuple):
    """`backend` is uv's --torch-backend for the build."""

    backend: str
    min_driver: int
    min_capability: float
    max_capability: float

    def has_kernels_for(self, gpu: GpuModel) -> bool:
        return self.min_capability <= gpu.compute_capability <= self.max_capability


# The builds that exist for every torch release in setup.py's range, preferred first. The first is also PyPI's build.
TORCH_BUILDS = (TorchBuild("cu130", 580, 7.5, float("inf")), TorchBuild("cu126", 525, 5.0, 9.0))


def _run_nvidia_smi(*arguments: str) -> str:
    """Standard output, which is empty if nvidia-smi is missing or fails."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def list_visible_devices() -> list[Device]:
    """The entries of CUDA_VISIBLE_DEVICES if it is set. Otherwise every GPU, or its MIG instances if it has any."""
    gpus, devices = [], []
    for section in re.split(r"(?m)^GPU ", _run_nvidia_smi("-L"))[1:]:
        index = section.partition(":")[0]
        gpu_uuid, *mig_uuids = re.findall(r"UUID: ([^)\s]+)", section) or [index]
        gpus.append(Device(index, gpu_uuid))
        devices += [Device(uuid, uuid) for uuid in mig_uuids] or gpus[-1:]
    if (inherited := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return devices

    def resolve_uuid(entry: str) -> str | None:
        if entry.startswith("MIG-") or (entry.isdigit() and not gpus):
            return entry
        if entry.startswith("GPU-"):  # CUDA accepts a prefix of the UUID.
            return next((gpu.uuid for gpu in gpus if gpu.uuid.startswith(entry)), None if gpus else entry)
        return next((gpu.uuid for gpu in gpus if gpu.identifier == entry), None)

    # CUDA ignores the first invalid entry, such as -1, and all entries after it.
    entries = takewhile(resolve_uuid, dict.fromkeys(entry.strip() for entry in inherited.split(",")))
    return [Device(entry, str(resolve_uuid(entry))) for entry in entries]


def list_gpu_models() -> list[GpuModel]:
    """The distinct models among the visible GPUs, or among all GPUs if only MIG instances or none are visible."""
    output = _run_nvidia_smi("--query-gpu=uuid,name,compute_cap,driver_version", "--format=csv,noheader")
    models = {
        row[0]: GpuModel(row[1], float(row[2]), row[3])
        for row in csv.reader(output.splitlines(), skipinitialspace=True)
        if len(row) == 4 and re.fullmatch(r"\d+\.\d \d[\d.]*", f"{row[2]} {row[3]}")
    }
    visible = [models[device.uuid] for device in list_visible_devices() if device.uuid in models]
    return list(dict.fromkeys(visible or models.values()))


def choose_torch_build(gpus: Sequence[GpuModel]) -> TorchBuild:
    """The preferred build that runs on all of `gpus`. Raises UserError, naming the remedy, if there is none."""
    names = " and ".join(map(str, gpus))
    builds = [build for build in TORCH_BUILDS if all(map(build.has_kernels_for, gpus))]
    if not builds:
        raise UserError(f"no torch build has kernels for {names}: select other GPUs with CUDA_VISIBLE_DEVICES")
    for build in builds:
        if all(gpu.driver_major >= build.min_driver for gpu in gpus):
            return build
    raise UserError(f"no torch build runs on {names}: update the NVIDIA driver to {builds[-1].min_driver} or later")


if __name__ == "__main__":
    try:
        if gpu_models := list_gpu_models():
            print(choose_torch_build(gpu_models).backend)
    except UserError as error:
        print(f"The GPU can't be used, because {error}", file=sys.stderr)

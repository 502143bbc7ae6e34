"""Exclusive allocation of this machine's GPUs, among all of a user's launchers."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import digest_of
from espnet_ext.common.gpus import Device, list_visible_devices

# A launcher inside a job divides that job's GPUs. With its parent's lock files it would deadlock.
_LOCK_SCOPE_VARIABLE = "ESPNET_EXT_GPU_LOCK_SCOPE"


class GpuLease(NamedTuple):
    device: Device
    lock: FileLock


class GpuPool:
    """Each visible GPU has `jobs_per_gpu` lock files. The kernel releases a lock when its launcher dies."""

    def __init__(self, required_count: int, jobs_per_gpu: int) -> None:
        self.devices = list_visible_devices() if required_count else []
        self.required_count, self.jobs_per_gpu = required_count, jobs_per_gpu
        if required_count > len(self.devices):
            inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
            source = "nvidia-smi -L lists" if inherited is None else f"CUDA_VISIBLE_DEVICES='{inherited}' selects"
            raise UserError(
                f"the requested GPU count is {required_count}, but {source} {len(self.devices)} on this machine: "
                "lower --ngpu, or choose a cluster in cmd.sh"
            )

    def acquire_gpus(self) -> list[GpuLease] | None:
        """Leases `required_count` distinct GPUs, idle ones first. Holds none and returns None if too few are free."""
        leases: dict[Device, GpuLease] = {}
        scope = os.environ.get(_LOCK_SCOPE_VARIABLE, "")
        for slot in range(self.jobs_per_gpu):
            for device in self.devices:
                if len(leases) == self.required_count or device in leases:
                    continue
                name = f"espnet-ext-gpu-{os.getuid()}-{digest_of([scope, device.uuid, slot])[:16]}.lock"
                lock = FileLock(Path(tempfile.gettempdir(), name))
                try:
                    lock.acquire(blocking=False)
                except Timeout:
                    continue
                leases[device] = GpuLease(device, lock)
        if len(leases) == self.required_count:
            return list(leases.values())
        release_gpus(list(leases.values()))
        return None


def release_gpus(leases: list[GpuLease]) -> None:
    for lease in leases:
        lease.lock.release()


def build_gpu_environment(devices: list[Device]) -> dict[str, str]:
    """The variables that restrict a job to `devices`. With none, the inherited ones apply."""
    if not devices:
        return {}
    identifiers = ",".join(device.identifier for device in devices)
    variables = {"CUDA_VISIBLE_DEVICES": identifiers, _LOCK_SCOPE_VARIABLE: str(os.getpid())}
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # The indices are nvidia-smi's, which CUDA orders differently.
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return variables

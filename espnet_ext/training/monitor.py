"""Reports the steps of an epoch, and stops a training that diverges."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from espnet_ext.common.errors import UserError
from espnet_ext.training.base import Epoch, Model

_MAX_CONSECUTIVE_OVERFLOWS = 30  # fp16's loss scaling overflows by design while it finds its scale.
_GPU_STEPS_PER_READ = 32


class StepMonitor:
    """Reading a value from a GPU waits for all queued work, so there the steps' values are read in groups."""

    def __init__(self, model: Model, epoch: Epoch, reporter: Any, summary_writer: Any, lr_option_names: str) -> None:
        self.model, self.epoch, self.reporter, self.summary_writer = model, epoch, reporter, summary_writer
        self.lr_option_names, self.log_interval = lr_option_names, max(len(epoch) // 20, 10)
        self.reported_count = self.overflow_count = 0
        self.pending: list[tuple[int, Tensor, int, float]] = []

    def add(self, step: int, values: Tensor, target_count: int, lr: float) -> None:
        """`values` are the model's statistics, and then the gradient norm."""
        self.pending.append((step, values, target_count, lr))
        if values.is_cpu or len(self.pending) == _GPU_STEPS_PER_READ:
            self.flush()

    def flush(self) -> None:
        pending, self.pending = self.pending, []
        rows = torch.stack([values for _, values, _, _ in pending]).tolist() if pending else []
        for (step, _, target_count, lr), (*values, norm) in zip(pending, rows, strict=True):
            stats = dict(zip(self.model.statistics, values, strict=True))
            self._require_finite(step, stats, norm)
            self.reporter.register(stats, target_count)
            self.reporter.register({"grad_norm": norm, "lr": lr})
            self.reporter.next()
            self.reported_count += 1
            if self.reported_count % self.log_interval == 0:
                logging.info(self.reporter.log_message(-self.log_interval))
                if self.summary_writer is not None:
                    self.reporter.tensorboard_add_scalar(self.summary_writer, -self.log_interval)

    def _require_finite(self, step: int, stats: dict[str, float], norm: float) -> None:
        is_fp16 = self.model.compute.dtype == torch.float16
        self.overflow_count = 0 if math.isfinite(norm) else self.overflow_count + 1
        if math.isfinite(stats["loss"]) and self.overflow_count <= is_fp16 * _MAX_CONSECUTIVE_OVERFLOWS:
            return
        values = ", ".join(f"{name} {value:.3g}" for name, value in (stats | {"gradient norm": norm}).items())
        remedy = f"lower {self.lr_option_names}" + (", or set 'precision: fp32'" if is_fp16 else "")
        position = f"epoch {self.epoch.number}, step {step + 1}"
        raise UserError(f"training stopped at {position}: a value is not finite ({values}): {remedy}")

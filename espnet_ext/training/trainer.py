"""ESPnet's trainer, with epochs that bound memory, agree for any number of ranks, and survive a kill."""

import dataclasses
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from espnet2.train.trainer import Trainer, TrainerOptions

from espnet_ext.common.files import atomic
from espnet_ext.common.progress import progress
from espnet_ext.training.base import Epoch, Model
from espnet_ext.training.checkpoints import Checkpoints, is_first_rank
from espnet_ext.training.monitor import StepMonitor
from espnet_ext.training.schedule import cosine_factor
from espnet_ext.training.step import run_batch, run_step

_ESPNET_CHECKPOINT, _LAST_EPOCH, _WITHIN_EPOCH = "checkpoint.pth", "resume_epoch.pth", "resume_step.pth"


@dataclasses.dataclass
class StepOptions(TrainerOptions):  # type: ignore[misc]
    warmup: float
    pass_tokens: int
    checkpoint_seconds: float
    cuda_graphs: bool


def _copy(source: Path, target: Path) -> None:
    with atomic(target) as scratch:
        shutil.copyfile(source, scratch)


class StepTrainer(Trainer):  # type: ignore[misc]
    rates: str

    @classmethod
    def build_options(cls, args: Any) -> StepOptions:
        return StepOptions(**{field.name: getattr(args, field.name) for field in dataclasses.fields(StepOptions)})

    @classmethod
    def run(cls, model: Model, trainer_options: StepOptions, **others: Any) -> None:
        directory, training = Path(trainer_options.output_dir), others["train_iter_factory"].training
        if is_first_rank():
            # ESPnet writes its checkpoint in place, so only our copy of a finished one can be trusted.
            (directory / _ESPNET_CHECKPOINT).unlink(missing_ok=True)
            if (directory / _LAST_EPOCH).exists():
                _copy(directory / _LAST_EPOCH, directory / _ESPNET_CHECKPOINT)
        training.prepare(model, directory, trainer_options.checkpoint_seconds)
        if dist.is_initialized():
            dist.barrier()
        cls.rates = training.rates
        if trainer_options.cuda_graphs:
            model.enable_cuda_graphs()
        super().run(model=model, trainer_options=trainer_options, **others)
        if is_first_rank():
            training.save(model, directory)

    @classmethod
    def train_one_epoch(
        cls,
        model: Any,
        iterator: Epoch,
        optimizers: Sequence[torch.optim.Optimizer],
        reporter: Any,
        summary_writer: Any,
        options: StepOptions,
        **_: Any,
    ) -> bool:
        model, (optimizer,), directory = getattr(model, "module", model), optimizers, Path(options.output_dir)
        scaler = torch.amp.GradScaler(model.compute.device.type, enabled=model.compute.dtype == torch.float16)
        parts = {"model": model, "optimizer": optimizer, "scaler": scaler}
        if iterator.number > 1 and is_first_rank():
            _copy(directory / _ESPNET_CHECKPOINT, directory / _LAST_EPOCH)
        saving = Checkpoints(directory / _WITHIN_EPOCH, options.checkpoint_seconds)
        if (restored := saving.restore(parts, epoch=iterator.number)) is not None:
            logging.info(f"Resumed inside epoch {iterator.number}, at step {restored}")
        first = restored or 0
        before, steps = (iterator.number - 1) * len(iterator), options.max_epoch * len(iterator)
        monitor = StepMonitor(model, iterator, reporter, summary_writer, cls.rates)
        label = f"training epoch {iterator.number}/{options.max_epoch}"
        for step in progress(range(first, len(iterator)), label, steps, before + first):
            if is_first_rank() and saving.due:
                monitor.flush()  # A checkpoint never holds the result of a step that diverged.
                saving.save(parts, epoch=iterator.number, step=step)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * cosine_factor(before + step, steps, options.warmup)
            batch = iterator[step]
            values, targets = run_step(model, batch, optimizer, scaler, options.pass_tokens, options.grad_clip)
            monitor.add(step, values, targets, optimizer.param_groups[0]["lr"])
        monitor.flush()
        return False

    @classmethod
    @torch.no_grad()
    def validate_one_epoch(cls, model: Any, iterator: Epoch, reporter: Any, options: StepOptions, **_: Any) -> None:
        model = getattr(model, "module", model)
        for values, targets in [run_batch(model, iterator[step], options.pass_tokens) for step in range(len(iterator))]:
            reporter.register(dict(zip(model.statistics, values.tolist(), strict=True)), targets)
            reporter.next()

"""Any `Training` as an ESPnet task."""

import argparse
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any, Protocol

import torch
from espnet2.iterators.abs_iter_factory import AbsIterFactory
from espnet2.tasks.abs_task import AbsTask
from espnet2.utils.types import str2bool

from espnet_ext.common.errors import UserError
from espnet_ext.training.base import Epoch, Model, Training
from espnet_ext.training.options import ScheduleOptions
from espnet_ext.training.placement import ATTEMPT_VARIABLE, Placement, ResourceOptions
from espnet_ext.training.trainer import StepTrainer


class Job(Protocol):
    @property
    def seed(self) -> int: ...
    @property
    def train(self) -> ScheduleOptions: ...


class _Epochs(AbsIterFactory):  # type: ignore[misc]
    def __init__(self, training: Training, mode: str) -> None:
        self.training, self.mode = training, mode

    def build_iter(self, epoch: int, shuffle: bool | None = None) -> Epoch:
        return self.training.epoch(self.mode, epoch)


class TrainingTask(AbsTask):  # type: ignore[misc]
    trainer = StepTrainer
    training: Training

    @classmethod
    def add_task_arguments(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--job", help="the kind of Training and its job, as the launching process wrote it")
        parser.add_argument("--warmup", type=float)
        parser.add_argument("--pass_tokens", type=int)
        parser.add_argument("--cuda_graphs", type=str2bool)
        parser.add_argument("--checkpoint_seconds", type=float)

    @classmethod
    def build_model(cls, args: argparse.Namespace) -> Model:
        kind, job = pickle.loads(Path(args.job).read_bytes())
        cls.training = kind(job)
        return cls.training.build_model(f"cuda:{torch.cuda.current_device()}" if args.ngpu else "cpu")

    @classmethod
    def build_optimizers(cls, args: argparse.Namespace, model: Model) -> list[torch.optim.Optimizer]:
        return [cls.training.build_optimizer(model)]

    @classmethod
    def build_task_iter_factory(cls, args: argparse.Namespace, iter_options: Any, mode: str) -> _Epochs:
        return _Epochs(cls.training, mode)

    @classmethod
    def build_collate_fn(cls, args: argparse.Namespace, train: bool) -> None:
        """Examples stay a list: the model packs them without padding."""

    @classmethod
    def build_preprocess_fn(cls, args: argparse.Namespace, train: bool) -> None:
        """Each `Training` prepares its own examples."""

    @classmethod
    def required_data_names(cls, train: bool = True, inference: bool = False) -> tuple[str, ...]:
        return ("examples",)

    @classmethod
    def optional_data_names(cls, train: bool = True, inference: bool = False) -> tuple[str, ...]:
        return ()


def build_distributed_arguments(placement: Placement, local_rendezvous_file: Path) -> dict[str, object]:
    """Sets every rank and size, since ESPnet would otherwise read inherited WORLD_SIZE, RANK and LOCAL_RANK.

    With one node and at most one GPU, training stays in this process and does not use torch.distributed.
    """
    rendezvous_file = str(placement.meeting_file if placement.nodes > 1 else local_rendezvous_file)
    if attempt := os.environ.get(ATTEMPT_VARIABLE):  # A killed attempt leaves a file that would block the next.
        rendezvous_file += f".{attempt}"
    return {
        "ngpu": placement.gpus,
        "multiprocessing_distributed": placement.gpus > 1,
        "dist_backend": "nccl" if placement.gpus else "gloo",
        "dist_init_method": f"file://{rendezvous_file}",
        "dist_world_size": placement.nodes,
        "dist_rank": placement.node,
        "local_rank": 0,
    }


def train(kind: type[Training], job: Job, directory: Path, resources: ResourceOptions, placement: Placement) -> None:
    """Trains in `directory`, or goes on from what is there."""
    if placement.gpus > (visible_count := torch.cuda.device_count() if placement.gpus else 0):
        raise UserError(f"--ngpu is {placement.gpus}, but the job's GPU count is {visible_count}: lower --ngpu")
    # With several GPUs, ESPnet spawns a process for each and passes it nothing but plain arguments.
    with tempfile.NamedTemporaryFile(suffix=".job") as job_file:
        pickle.dump((kind, job), job_file)
        job_file.flush()
        arguments: dict[str, object] = {
            "job": job_file.name,
            "output_dir": directory,
            "iterator_type": "task",
            "resume": True,
            "seed": job.seed,
            "max_epoch": job.train.epochs,
            "grad_clip": job.train.grad_clip,
            "warmup": job.train.warmup,
            "pass_tokens": resources.tokens_a_pass(placement.gpus > 0),
            "cuda_graphs": resources.cuda_graphs,
            "checkpoint_seconds": resources.checkpoint_seconds,
            "keep_nbest_models": 1,
            "use_matplotlib": False,
            **build_distributed_arguments(placement, Path(job_file.name).with_suffix(".ranks")),
        }
        args = TrainingTask.get_parser().parse_args([f"--{name}={value}" for name, value in arguments.items()])
        args.best_model_criterion = [("valid", "loss", "min")]
        TrainingTask.main(args)

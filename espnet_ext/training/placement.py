"""Where and how a training runs. Neither changes its result. Importing this does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeFloat, PositiveInt

from espnet_ext.common.options import Options

# The Slurm launcher sets this to a value that all nodes of a job share, and that changes when the job is requeued.
ATTEMPT_VARIABLE = "ESPNET_EXT_ATTEMPT"


class ResourceOptions(Options):
    """What trades memory or disk for time. Changing these makes nothing stale."""

    pass_tokens: PositiveInt | None = None
    checkpoint_seconds: NonNegativeFloat = 120
    cuda_graphs: bool = False

    def tokens_a_pass(self, on_gpu: bool) -> int:
        return self.pass_tokens or (10240 if on_gpu else 640)


@dataclass(frozen=True)
class Placement:
    """This process among the nodes that train one model. They meet through a file that all can see."""

    gpus: int = 0
    node: int = 0
    nodes: int = 1
    meeting_file: Path | None = None

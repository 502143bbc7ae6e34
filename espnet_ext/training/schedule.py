"""The learning rate over a run."""

import math


def cosine_factor(step: int, steps: int, warmup: float) -> float:
    rising = math.ceil(warmup * steps)
    return (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2

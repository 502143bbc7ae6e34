"""The audio that stage 4 tokenizes: a set as it is, a noisy copy of it, or sounds without words."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from espnet_ext.common.files import seed_of
from espnet_ext.data.audio import Wave
from espnet_ext.data.directory import Utterance
from espnet_ext.data.noise import RandomNoise
from espnet_ext.recipe.artifact import Input
from espnet_ext.recipe.config import AugmentOptions
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.sets import CheckedSet

Sound = tuple[str, Callable[[], Wave]]


@lru_cache(1)
def _utterances(checked: CheckedSet) -> list[Utterance]:
    return checked.utterances()


@dataclass(frozen=True)
class Recorded:
    set: str

    @property
    def name(self) -> str:
        return self.set

    def options(self, run: Run) -> dict[str, Any]:
        return {}

    def inputs(self, run: Run) -> dict[str, Input]:
        return {"audio": Input(CheckedSet(run, self.set), "audio")}

    def parts(self, run: Run, size: int) -> int:
        return CheckedSet(run, self.set).parts_of(size)

    def sounds(self, run: Run, share: slice) -> list[Sound]:
        return [(utterance.id, utterance.load) for utterance in _utterances(CheckedSet(run, self.set))[share]]


@dataclass(frozen=True)
class Noisy(Recorded):
    copy: int

    @property
    def name(self) -> str:
        return f"{self.set}@noisy{self.copy}"  # No set's own name has an @.

    def options(self, run: Run) -> dict[str, Any]:
        return {"noise": run.source("noise", run.config.noise.identity), "seed": run.config.seed}

    def sounds(self, run: Run, share: slice) -> list[Sound]:
        noise = RandomNoise(run.config.noise)

        def perturbed(key: str, load: Callable[[], Wave]) -> Wave:
            return noise(load(), np.random.default_rng(seed_of(run.config.seed, self.copy, key)))

        return [(key, partial(perturbed, key, load)) for key, load in super().sounds(run, share)]


@dataclass(frozen=True)
class NonSpeech:
    count: int

    @property
    def name(self) -> str:
        return f"@non_speech{self.count}"

    def options(self, run: Run) -> dict[str, Any]:
        return {"seed": run.config.seed}

    def inputs(self, run: Run) -> dict[str, Input]:
        return {}

    def parts(self, run: Run, size: int) -> int:
        return -(-self.count // size)

    def sounds(self, run: Run, share: slice) -> list[Sound]:
        from espnet_ext.data.non_speech import non_speech

        def sound(number: int) -> Wave:
            return non_speech(np.random.default_rng([run.config.seed, number]))

        return [(f"sound{number:07d}", partial(sound, number)) for number in range(self.count)[share]]


Sounds = Recorded | NonSpeech


def added_to(train_set: str, augment: AugmentOptions) -> list[Sounds]:
    copies: list[Sounds] = [Noisy(train_set, copy + 1) for copy in range(augment.noisy_copies)]
    return copies + ([NonSpeech(augment.non_speech)] if augment.non_speech else [])

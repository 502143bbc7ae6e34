"""What users hand over as speech: files, `wav.scp`, data directories and arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.errors import UserError
from espnet_ext.data.audio import AudioError, Wave, conform
from espnet_ext.data.directory import AudioIndex, Utterance
from espnet_ext.data.table import canonical, raise_problems

Audio = str | os.PathLike[str] | NDArray[Any] | Utterance
Batch = list[Any] | tuple[Audio, ...]  # A list is invariant, so list[Audio] would refuse a list[str].
T = TypeVar("T")
_MOST_CHANNELS = 32


def utterances_in(inputs: Sequence[Path]) -> list[Utterance]:
    """An audio file's id is its stem, with underscores for spaces."""
    found: dict[str, Utterance] = {}
    for path in inputs:
        if path.is_dir() or path.suffix.lower() == ".scp":
            index = AudioIndex(path / "wav.scp" if path.is_dir() else path)
            raise_problems(index.problems)
            utterances = index.utterances
        else:
            utterances = [Utterance("_".join(canonical(path.stem).split()), path)]
        for utterance in utterances:
            if found.setdefault(utterance.id, utterance) is not utterance:
                other = found[utterance.id].source
                raise UserError(
                    f"{other} and {utterance.source} would both have the id '{utterance.id}': list them in a wav.scp"
                )
    return list(found.values())


def blocks_of(audio: Audio, sample_rate: int) -> Iterator[Wave]:
    """An array or tensor has samples on one axis, and may have channels on another."""
    if isinstance(audio, str | os.PathLike):
        audio = Utterance("", Path(audio))
    if isinstance(audio, Utterance):
        yield from audio.blocks()
        return
    samples = np.asarray(audio.detach().cpu() if hasattr(audio, "detach") else audio)
    if samples.ndim not in (1, 2) or samples.size == 0 or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise AudioError(f"an array of shape {samples.shape} is not one recording: give a list for a batch")
    yield conform(samples.T if samples.shape[0] < samples.shape[-1] else samples, sample_rate)


def one_or_many(speech: Any, each: Callable[[Sequence[Audio]], Iterable[T | AudioError]]) -> T | list[T]:
    """A list for a list or tuple of recordings, else one result. The first unreadable recording raises."""
    batch, results = isinstance(speech, list | tuple), []
    for result in each(speech if batch else [speech]):
        if isinstance(result, AudioError):
            raise result
        results.append(result)
    return results if batch else results[0]

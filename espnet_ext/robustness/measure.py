"""Unit edit distance for tokenizers, and error rates for recognisers, on the same perturbed audio."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from espnet_ext.common.compute import Compute
from espnet_ext.common.files import seed_of
from espnet_ext.common.progress import progress
from espnet_ext.data.audio import SAMPLE_RATE, AudioError, Wave
from espnet_ext.data.directory import Utterance
from espnet_ext.data.noise import Perturbation
from espnet_ext.inference.speech2text import Speech2Text
from espnet_ext.scoring.counts import total
from espnet_ext.scoring.metric import WORD_METRIC, Metric
from espnet_ext.scoring.sclite import align, pairs_of
from espnet_ext.scoring.significance import compute_interval
from espnet_ext.tokenizers.base import Tokenizer, Units
from espnet_ext.tokenizers.registry import checked_units


def perturbed(wave: Wave, key: str, perturbation: Perturbation, seed: int) -> Wave:
    """An utterance gets the same noise at every level, whatever else is measured."""
    return perturbation(wave, np.random.default_rng(seed_of("robustness", seed, key)))


def unit_stability(
    tokenizers: Mapping[str, Tokenizer],
    utterances: Sequence[Utterance],
    conditions: Mapping[str, Perturbation],
    compute: Compute,
    seed: int,
) -> dict[str, dict[str, Any]]:
    """UED is the summed edit distance over the summed clean length, in %, without de-duplication."""

    def units_of(wave: Wave) -> list[Units]:
        return [checked_units(tokenizer, wave) for tokenizer in tokenizers.values()]

    def one(utterance: Utterance) -> tuple[int, list[Units], list[list[int]]]:
        wave = utterance.load()
        clean = units_of(wave)
        noisy = (units_of(perturbed(wave, utterance.id, own, seed)) for own in conditions.values())
        edits = [[Levenshtein.distance(a.tolist(), b.tolist()) for a, b in zip(clean, n, strict=True)] for n in noisy]
        return len(wave), clean, edits

    seconds, distances = 0.0, np.zeros((len(conditions), len(tokenizers)))
    counts = [np.zeros(tokenizer.n_units, int) for tokenizer in tokenizers.values()]
    for samples, clean, edits in progress(compute.map(one, utterances), "unit edit distance", len(utterances)):
        seconds, distances = seconds + samples / SAMPLE_RATE, distances + edits
        for own, units in zip(counts, clean, strict=True):
            np.add.at(own, units, 1)
    figures = {}
    for name, own, edited in zip(tokenizers, counts, distances.T, strict=True):
        rates, shares = 100 * edited / max(1, own.sum()), own[own > 0] / own.sum()
        figures[name] = {
            "ued": float(rates.mean()),
            "conditions": dict(zip(conditions, rates.tolist(), strict=True)),
            "units": len(own),
            "units_used": len(shares),
            "bitrate": float(own.sum() / seconds * np.log2(len(own))),
            "entropy_bitrate": float(own.sum() / seconds * abs(shares @ np.log2(shares))),
        }
    return figures


def word_errors(
    reference: Mapping[str, str], hypotheses: Iterable[str], metric: Metric = WORD_METRIC
) -> dict[str, Any]:
    """`hypotheses` are in the order of `reference`."""
    counts = [one.counts for one in align(pairs_of(reference, dict(zip(reference, hypotheses, strict=True))), metric)]
    return {"wer": total(counts).rate, "wer_interval": compute_interval(counts)}


def errors_in_noise(
    model: Speech2Text,
    utterances: Sequence[Utterance],
    text: Mapping[str, str],
    noise: Perturbation | None,
    seed: int,
    metric: Metric,
) -> dict[str, Any]:
    waves = (perturbed(one.load(), one.id, noise, seed) if noise else one.load() for one in utterances)
    hypotheses, label = [], f"recognising at {noise.level:g} dB" if noise else "recognising clean speech"
    suppressed_count = 0
    for transcript in progress(model.each(waves), label, len(utterances)):
        if isinstance(transcript, AudioError):
            raise transcript
        hypotheses.append(transcript.text)
        suppressed_count += bool(transcript.suppressed_segments)
    return {
        "snr": noise and noise.level,
        "suppressed": suppressed_count,
        **word_errors({one.id: text[one.id] for one in utterances}, hypotheses, metric),
    }

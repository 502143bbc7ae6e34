"""One run of the robustness benchmark, from what the user gave to its figures."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError, some_of, unknown
from espnet_ext.data.directory import Utterance
from espnet_ext.data.table import read_text
from espnet_ext.inference.inputs import utterances_in
from espnet_ext.inference.speech2text import Speech2Text
from espnet_ext.robustness.conditions import conditions, split_kinds
from espnet_ext.robustness.measure import errors_in_noise, unit_stability
from espnet_ext.robustness.subjects import Subjects
from espnet_ext.scoring.metric import Metric
from espnet_ext.scoring.options import MetricOptions
from espnet_ext.tokenizers.encoders.pool import EncoderPool
from espnet_ext.tokenizers.registry import load_tokenizer


@dataclass(frozen=True)
class Settings:
    """What is left empty comes from the recipe, if one is measured."""

    data: Sequence[Path] = ()
    noise: Path | None = None
    unseen: Sequence[str] = ()
    snrs: Sequence[float] = ()
    wer_noise: str | None = None
    utterances: int | None = None
    view: str | None = None
    seed: int = 0
    device: str = "auto"
    unit: str | None = None
    language: str | None = None

    def completed_by(self, subjects: Subjects) -> "Settings":
        if not (run := subjects.run):
            return self
        own, sets = run.config.noise, run.options.test_sets or run.held_out_sets
        settings = replace(self, data=self.data or [run.data / name for name in sets])
        if self.noise or not own.folder:
            return settings
        return replace(settings, noise=run.options.recipe / own.folder, unseen=self.unseen or own.unseen)


def speech_in(settings: Settings, needs_text: bool) -> tuple[list[Utterance], dict[str, str]]:
    if not settings.data:
        raise UserError("give the speech to measure on with --data")
    utterances = utterances_in(settings.data)
    text: dict[str, str] = {}
    if settings.utterances is not None:
        if settings.utterances < 1:
            raise UserError("--utterances must be at least 1")
        utterances = random.Random(settings.seed).sample(utterances, min(settings.utterances, len(utterances)))
    for folder in settings.data if needs_text else ():
        text |= read_text(folder / "text") if (folder / "text").is_file() else {}
    if needs_text and (lacking := [one.id for one in utterances if one.id not in text]):
        raise UserError(f"WER needs data directories with a 'text' for {some_of(lacking)}. For UED alone, add --snr")
    return utterances, text


def _select_metric(subjects: Subjects, settings: Settings, references: Iterable[str]) -> Metric:
    """One metric for all models: the recipe's, or else the first packed model's, unless `settings` override it."""
    pack_options = (index.scoring for _, index in subjects.packs.values())
    stored = subjects.run.config.scoring if subjects.run else next(pack_options, MetricOptions())
    overrides = {name: value for name, value in (("unit", settings.unit), ("language", settings.language)) if value}
    return MetricOptions.parse(stored.get_metric_fields() | overrides, "robustness").resolve_metric(references)


def run_benchmark(subjects: Subjects, settings: Settings) -> dict[str, Any]:
    settings = settings.completed_by(subjects)
    packs = subjects.packs if settings.snrs else {}
    utterances, text = speech_in(settings, bool(packs))
    metric = _select_metric(subjects, settings, text.values())
    if settings.unseen and not settings.noise:
        raise UserError("--unseen names kinds of noise in a folder: give it with --noise")
    compute = Compute.choose(settings.device)
    pools = {source: EncoderPool(compute, untrusted=source) for source, _ in subjects.packs.values()}
    shared = EncoderPool(compute)
    tokenizers = {
        name: load_tokenizer(folder, pools.get(source, shared), source)
        for name, (folder, source) in subjects.tokenizers.items()
    }
    heard = {digest for tokenizer in tokenizers.values() for digest in tokenizer.noise_heard()}
    heard |= {digest for _, index in packs.values() for digest in index.noise_heard}
    seen, unseen = split_kinds(settings.noise, settings.unseen, heard) if settings.noise else ([], [])
    tried = conditions(settings.noise, seen, unseen)
    wer_noise = settings.wer_noise or ("unseen" if "unseen" in tried else "real" if "real" in tried else "pink")
    if wer_noise not in (choices := [name for name in tried if name != "bit_crush"]):
        raise unknown("noise for the WER", wer_noise, choices)
    for name, (_, index) in packs.items():
        if settings.view and settings.view not in index.choices:
            raise unknown(f"view of {name}:", settings.view, index.choices)

    noises = [None, *(replace(tried[wer_noise], level=snr) for snr in sorted(set(settings.snrs), reverse=True))]
    recognisers = {}
    for name, (folder, _) in packs.items():
        model = Speech2Text.from_pretrained(folder, settings.view, settings.device)
        errors = [errors_in_noise(model, utterances, text, noise, settings.seed, metric) for noise in noises]
        recognisers[name] = {"view": model.view, "errors": errors}
    return {
        "utterances": len(utterances),
        "levels": {name: own.level for name, own in tried.items()},
        "seen": seen,
        "unseen": unseen,
        "wer_noise": wer_noise,
        "unit": metric.unit,
        "tokenizers": unit_stability(tokenizers, utterances, tried, compute, settings.seed),
        "recognisers": recognisers,
    }

"""Stage 3, first half: the layer probe, for `layer: auto` and `probe.encoders`."""

import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from espnet_ext.common.files import read_json, write_json, write_lines
from espnet_ext.data.directory import Utterance
from espnet_ext.recipe.artifact import Input, Whole
from espnet_ext.recipe.report.table import Table
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.scoring.metric import RATE_NAMES
from espnet_ext.scoring.sclite import pairs_of
from espnet_ext.scoring.score import Score


def _some_minutes(checked: CheckedSet, minutes: float) -> list[Utterance]:
    utterances, seconds = checked.shuffled(), checked.seconds()
    starts = accumulate((seconds[utterance.id] for utterance in utterances), initial=0.0)
    return [utterance for utterance, start in zip(utterances, starts, strict=False) if start < 60 * minutes]


@dataclass(frozen=True)
class LayerProbe(Whole):
    encoder: str
    stage = 3

    @property
    def directory(self) -> Path:
        return self.run.exp / "probe" / self.encoder

    @property
    def _sets(self) -> dict[str, CheckedSet]:
        options = self.run.options
        return {"train": CheckedSet(self.run, options.train_set), "dev": CheckedSet(self.run, options.valid_set)}

    def options(self) -> dict[str, Any]:
        config = self.run.config
        encoder = self.run.source(f"encoder/{self.encoder}", config.encoders[self.encoder].identity)
        probe = config.probe.model_dump(exclude={"encoders"})
        return {
            "encoder": encoder | {"layer": None},
            "probe": probe,
            "scoring": config.scoring.get_metric_fields(),
            "seed": config.seed,
            "precision": config.precision,
        }

    def inputs(self) -> dict[str, Input]:
        return {f"{role} {file}": Input(own, file) for role, own in self._sets.items() for file in ("audio", "text")}

    @property
    def choice(self) -> int:
        return int(read_json(self.directory / "choice.json")["layer"])

    def fill(self, workspace: Path) -> None:
        from espnet_ext.recipe.report.plots import line_plot
        from espnet_ext.tokenizers.encoders.pool import load_encoder
        from espnet_ext.tokenizers.probe import probe_layers

        config, compute, (train, dev) = self.run.config, self.run.compute(), self._sets.values()
        encoder, _ = load_encoder(config.encoders[self.encoder], compute)
        samples = _some_minutes(train, config.probe.train_minutes), _some_minutes(dev, config.probe.dev_minutes)
        with tempfile.TemporaryDirectory(dir=workspace) as scratch:
            decodes = probe_layers(
                encoder, *samples, train.table("text"), config.probe.steps, config.seed, compute, Path(scratch)
            )
        text = dev.table("text")
        metric = config.scoring.resolve_metric(text.values())
        scores = [
            Score.compute(pairs_of({key: text[key] for key in decode}, decode), metric).summary() for decode in decodes
        ]
        best = min(range(len(scores)), key=lambda layer: (scores[layer]["wer"] or 0, scores[layer]["cer"] or 0))
        write_json(workspace / "choice.json", {"layer": best})
        rate_keys = {RATE_NAMES[metric.unit]: "wer", "CER": "cer"}
        rows = [
            [layer, *(score[key] for key in rate_keys.values()), "chosen" if layer == best else ""]
            for layer, score in enumerate(scores)
        ]
        caption = f"Greedy CTC on {len(samples[1])} utterances of {dev.name}. The paper chose on test-clean instead."
        table = Table(f"Layer probe of {self.encoder}", ["Layer", *rate_keys, ""], rows, caption)
        write_lines(workspace / "probe.md", [table.markdown(), "![Error rates by layer](probe.png)"])
        curves = {name: list(enumerate(score[key] for score in scores)) for name, key in rate_keys.items()}
        (workspace / "probe.png").write_bytes(line_plot(curves, "Layer", f"Error rate on {dev.name} (%)"))

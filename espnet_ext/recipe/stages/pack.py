"""Stage 10: a folder with all that `transcribe` needs, base models aside."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espnet_ext.common.files import write_json, write_lines
from espnet_ext.inference.pack import FORMAT, PackIndex, pack_digests
from espnet_ext.recipe.artifact import MANIFEST, Artifact, Input, Whole
from espnet_ext.recipe.methods import ORACLE, ROVER
from espnet_ext.recipe.stages.combinations import RoverTuning
from espnet_ext.recipe.stages.decoders import MIN_EVIDENCE, DecodedView, TrainedDecoder
from espnet_ext.recipe.stages.scores import list_decodes, scores_of
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.recipe.stages.streams import BpeModel
from espnet_ext.recipe.stages.tokenizers import FittedTokenizer
from espnet_ext.scoring.options import MetricOptions
from espnet_ext.tokenizers.base import TRAINING_FOLDER
from espnet_ext.views.view import JOINT


@dataclass(frozen=True)
class PackedModel(Whole):
    name: str
    stage = 10

    @property
    def directory(self) -> Path:
        return self.run.exp / self.name / "pack"

    @property
    def _streams(self) -> dict[str, list[str]]:
        experiment = self.run.experiment
        return {name: experiment.streams[name].tokenizers for name in experiment.systems[self.name].streams}

    @property
    def _tokenizers(self) -> dict[str, FittedTokenizer]:
        return {name: FittedTokenizer(self.run.trainer, name) for names in self._streams.values() for name in names}

    @property
    def _tuning(self) -> RoverTuning | None:
        return RoverTuning(self.run.trainer, self.name) if self.name in self.run.experiment.combinations else None

    @property
    def _dev_decodes(self) -> dict[str, DecodedView]:
        views = self.run.experiment.systems[self.name].searches
        return {view: DecodedView(self.run, self.name, view, self.run.options.valid_set) for view in views}

    def options(self) -> dict[str, Any]:
        search = self.run.experiment.systems[self.name].search.plain()
        scoring = self.run.config.scoring.get_metric_fields()
        return {"search": search, "scoring": scoring, "dev": self.run.options.valid_set, "note": self.run.config.note}

    def inputs(self) -> dict[str, Input]:
        run = self.run
        parts: list[Artifact] = [TrainedDecoder(run.trainer, self.name), *scores_of(run, self.name)]
        parts += [*self._tokenizers.values(), *(BpeModel(run.trainer, stream) for stream in self._streams)]
        parts += [self._tuning] if self._tuning else []
        durations = {f"{name} durations": Input(CheckedSet(run, name), "utt2dur") for name in run.held_out_sets}
        thresholds = {f"{view} min_evidence": Input(decode, MIN_EVIDENCE) for view, decode in self._dev_decodes.items()}
        numbered = {f"{type(part).__name__} {index}": Input(part) for index, part in enumerate(parts)}
        return durations | thresholds | numbered

    def fill(self, workspace: Path) -> None:
        from espnet_ext.recipe.report.card import model_card
        from espnet_ext.recipe.report.rows import build_rows

        run, system = self.run, self.run.experiment.systems[self.name]
        shutil.copytree(TrainedDecoder(run.trainer, self.name).directory / "model", workspace / "decoder")
        training = shutil.ignore_patterns(TRAINING_FOLDER)
        for name, tokenizer in self._tokenizers.items():
            shutil.copytree(tokenizer.directory / "model", workspace / "tokenizers" / name, ignore=training)
        for stream in self._streams:
            source = BpeModel(run.trainer, stream).directory
            shutil.copytree(source, workspace / "streams" / stream, ignore=shutil.ignore_patterns(MANIFEST))

        rows = build_rows(run, list_decodes(run, self.name))
        on_dev = [row for row in rows if row["set"] == run.options.valid_set and row["view"] != ORACLE]
        choice = self._tuning.choice if self._tuning else None
        records = [TrainedDecoder(run.trainer, self.name).llm_record]
        records += [record for tokenizer in self._tokenizers.values() for record in tokenizer.facts["base_models"]]
        index = PackIndex(
            format=FORMAT,
            views=system.views,
            streams=self._streams,
            search=system.search,
            min_evidence={view: decode.read_min_evidence() for view, decode in self._dev_decodes.items()},
            precision=run.config.precision,
            rover=choice and choice | {"order": [view for _, view in choice["order"]]},
            default_view=min(on_dev, key=lambda row: (row["wer"] or 0, row["view"] != JOINT, row["view"] != ROVER))[
                "view"
            ],
            uncut_seconds=max(max(CheckedSet(run, name).seconds().values()) for name in run.held_out_sets),
            base_models=list({record["digest"]: record for record in records}.values()),
            noise_heard=run.config.noise.heard() if system.augment.noisy_copies else [],
            scoring=MetricOptions(**run.config.scoring.get_metric_fields()),
            files=pack_digests(workspace),
        )
        write_json(workspace / "pack.json", index.plain())
        write_lines(workspace / "README.md", [model_card(run, self.name, index, rows)])

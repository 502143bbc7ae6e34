"""Stage 9, first half: sclite's scores, in the scoring unit and in characters, beside each decode."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espnet_ext.common.files import digest_of
from espnet_ext.data.table import read_text, write_table
from espnet_ext.recipe.artifact import Input, Whole
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.combinations import AnyDecode, decodes_of
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.scoring.sclite import pairs_of
from espnet_ext.scoring.score import SCORE_DIRECTORIES, Rate, write_score


def subsets_of(run: Run, name: str) -> dict[str, list[str]]:
    """The utterances of each source of a set, and of all but each of `scoring.without_sources`."""
    sources, subsets = CheckedSet(run, name).table("utt2source"), defaultdict(list)
    for key, source in sources.items():
        subsets[source].append(key)
    for left_out in run.config.scoring.without_sources:
        subsets[f"without_{left_out}"] = [key for key, source in sources.items() if source != left_out]
    return {label: keys for label, keys in sorted(subsets.items()) if keys}


def subset_text(label: str) -> str:
    """The file, beside a decode's word score, with a subset's hypotheses."""
    return f"text.{label if label.isidentifier() else digest_of(label)[:10]}"


@dataclass(frozen=True)
class Scored(Whole):
    decode: AnyDecode
    rate: Rate
    stage = 9

    @property
    def directory(self) -> Path:
        return self.decode.directory / SCORE_DIRECTORIES[self.rate]

    def options(self) -> dict[str, Any]:
        return {"scoring": self.run.config.scoring.plain()}

    def inputs(self) -> dict[str, Input]:
        labels = {
            name: Input(CheckedSet(self.run, self.decode.set), name) for name in ("text", "utt2spk", "utt2source")
        }
        return labels | {"hypotheses": Input(self.decode, "text")}

    def fill(self, workspace: Path) -> None:
        checked, text = CheckedSet(self.run, self.decode.set), read_text(self.decode.directory / "text")
        pairs = pairs_of(checked.table("text"), text, checked.table("utt2spk"))
        metric = self.run.config.scoring.resolve_metric(pair.reference for pair in pairs)
        write_score(pairs, self.rate, metric, workspace)
        if self.rate == "wer":
            for label, keys in subsets_of(self.run, self.decode.set).items():
                write_table(workspace / subset_text(label), {key: text[key] for key in keys})


def list_decodes(run: Run, name: str) -> list[AnyDecode]:
    """Those of a system or combination on this run's dev and test sets."""
    return [decode for set_name in run.held_out_sets for decode in decodes_of(run, name, set_name)]


def scores_of(run: Run, name: str) -> list[Scored]:
    return [Scored(run, decode, rate) for decode in list_decodes(run, name) for rate in SCORE_DIRECTORIES]


def scored_names(run: Run) -> list[str]:
    """The systems that this run builds, and the combinations that need no others."""
    combined = [
        n for n in run.config.combinations if all(m.system in run.systems for m in run.experiment.combinations[n])
    ]
    return [*run.systems, *combined]

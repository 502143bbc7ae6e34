"""The figures of "Beyond Encoder Fusion", for systems that are set up as in that paper."""

import csv
from functools import cache
from pathlib import Path

from espnet_ext.decoder.options import DecoderOptions, SearchOptions, TrainOptions
from espnet_ext.recipe.config import AugmentOptions
from espnet_ext.recipe.methods import ORACLE, ROVER, Member
from espnet_ext.recipe.run import Run
from espnet_ext.views.view import JOINT

_LETTERS = {
    ("hubert_large_ll60k", None, 24): "H",
    ("wavlm_large", None, 24): "W",
    ("hf_wav2vec2_custom", "facebook/mms-300m", 15): "M",
}


@cache
def _figures() -> dict[tuple[str, str, str], dict[str, str]]:
    with Path(__file__).with_name("published.tsv").open() as file:
        return {(row["method"], row["encoders"], row["view"]): row for row in csv.DictReader(file, delimiter="\t")}


def _letters(run: Run, names: list[str]) -> str:
    encoders = (run.config.encoders.get(name) for name in names)
    natural = (e if e and e.speed == 1 else None for e in encoders)
    return "".join(_LETTERS.get((e.upstream, e.checkpoint, e.layer), "?") if e else "?" for e in natural)  # type: ignore[arg-type]


def _is_as_in_paper(run: Run, name: str) -> bool:
    system, config = run.experiment.systems[name], run.config
    return (
        (system.decoder, system.train, system.search) == (DecoderOptions(), TrainOptions(), SearchOptions())
        and config.scoring.unit in ("auto", "word")
        and system.augment == AugmentOptions()
        and (config.kmeans.clusters, config.bpe.pieces, config.systems[name].times) == (2000, 6000, 3)
        and run.trainer.options.train_set == "train_960"
    )


def published(run: Run, member: Member, set_name: str) -> str | None:
    """The paper's "WER / CER" for this decode, if there is one."""
    if spec := run.config.systems.get(member.system):
        method, systems, encoders = str(spec.method), [member.system], spec.of
    else:
        systems = [one.system for one in run.experiment.combinations[member.system]]
        singles = all(run.config.systems[system].method == "single" for system in systems)
        method, encoders = "singles" if singles else "", [run.config.systems[system].of[0] for system in systems]
    view = member.view if member.view in (ROVER, JOINT, ORACLE) else _letters(run, member.view.split("+"))
    row = _figures().get((method, _letters(run, encoders), view), {})
    if row.get(f"{set_name} wer") and all(_is_as_in_paper(run, system) for system in systems):
        return f"{row[f'{set_name} wer']} / {row[f'{set_name} cer']}"
    return None

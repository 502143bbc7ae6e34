"""One self-contained page: the tables, training curves, breakdowns, calibration and the worst utterances."""

import base64
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from pathlib import Path
from typing import Any

import jinja2

from espnet_ext.common.files import read_json
from espnet_ext.recipe.methods import ORACLE, Member
from espnet_ext.recipe.report.plots import line_plot
from espnet_ext.recipe.report.rows import resolve_set_metric
from espnet_ext.recipe.report.table import Table, cell_text
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.combinations import AnyDecode
from espnet_ext.recipe.stages.decoders import TrainedDecoder, decode_directory
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.scoring.counts import Counts, total
from espnet_ext.scoring.metric import RATE_NAMES, TOKEN_NAMES, Metric
from espnet_ext.scoring.rover import read_decode
from espnet_ext.scoring.sclite import Alignment
from espnet_ext.scoring.score import load_alignments
from espnet_ext.scoring.tokens import split_words

_WORST_UTTERANCES, _WORST_GROUPS = 10, 50
_SECONDS = (2, 5, 10, 20, 40)
_CONFIDENCES = (0.5, 0.7, 0.9, 0.97)

Errors = Mapping[str, Mapping[str, Counts]]


def _range_of(value: float, edges: Sequence[float]) -> str:
    place = bisect_left(edges, value)
    return f"over {edges[-1]}" if place == len(edges) else f"{edges[place - 1] if place else 0} to {edges[place]}"


def _breakdown(title: str, labels: Mapping[str, str], errors: Errors, metric: Metric, worst_first: bool) -> Table:
    groups = defaultdict(list)
    for key, label in labels.items():
        groups[label].append(key)
    totals = {label: [total(view[key] for key in keys) for view in errors.values()] for label, keys in groups.items()}
    shown = (
        nlargest(_WORST_GROUPS, totals, lambda label: total(totals[label]).rate or 0) if worst_first else list(totals)
    )
    rows = [[label, totals[label][0].words, *(counts.rate for counts in totals[label])] for label in shown]
    caption = f"The worst {len(shown)} of {len(totals)}." if len(shown) < len(totals) else ""
    return Table(f"{RATE_NAMES[metric.unit]} by {title}", [title, TOKEN_NAMES[metric.unit], *errors], rows, caption)


def _calibration(directory: Path, alignments: Mapping[str, Alignment], metric: Metric) -> Iterator[list[object]]:
    decode = read_decode(directory / "text", directory / "confidence")
    bins: dict[int, list[float]] = defaultdict(lambda: [0, 0.0, 0])
    for key, alignment in alignments.items():
        kinds = [step[0] for step in alignment.path.split(":") if step and step[0] != "D"]
        for kind, confidence in zip(kinds, split_words(*decode[key], metric).confidences, strict=True):
            tally = bins[bisect_left(_CONFIDENCES, confidence)]
            tally[:] = tally[0] + 1, tally[1] + confidence, tally[2] + (kind == "C")
    for _, (words, confidence, right) in sorted(bins.items()):
        yield [_range_of(confidence / words, _CONFIDENCES), words, 100 * confidence / words, 100 * right / words]


def _analysis(run: Run, name: str, set_name: str, reported: Sequence[Member]) -> dict[str, Any]:
    """`reported` are the members that have a valid decode of the set."""
    members = [member for member in reported if member.system == name and member.view != ORACLE]
    if name not in run.experiment.systems:
        members = [*run.experiment.combinations[name], *members]
    members, metric = [member for member in members if member in reported], resolve_set_metric(run, set_name)
    folders = {m.view if m.system == name else "/".join(m): decode_directory(run, *m, set_name) for m in members}
    aligned = {label: load_alignments(folder) for label, folder in folders.items()}
    errors = {label: {key: one.counts for key, one in own.items()} for label, own in aligned.items()}
    checked = CheckedSet(run, set_name)
    durations = {key: _range_of(s, _SECONDS) for key, s in sorted(checked.seconds().items(), key=lambda item: item[1])}
    calibration = [
        [label, *row] for label, folder in folders.items() for row in _calibration(folder, aligned[label], metric)
    ]
    tables = [
        _breakdown("speaker", checked.table("utt2spk"), errors, metric, True),
        _breakdown("source", checked.table("utt2source"), errors, metric, True),
        _breakdown("seconds", durations, errors, metric, False),
        Table(
            "Confidence calibration",
            ["view", "confidence", TOKEN_NAMES[metric.unit], "mean confidence %", "right %"],
            calibration,
        ),
    ]
    summed = {key: sum(view[key].errors for view in errors.values()) for key in durations}
    worst = {
        key: {label: list(own[key].steps()) for label, own in aligned.items()}
        for key in nlargest(_WORST_UTTERANCES, summed, summed.__getitem__)
        if summed[key]
    }
    return {"title": f"{name} on {set_name}", "tables": [table for table in tables if table.rows], "worst": worst}


def _curves(run: Run, name: str) -> str:
    epochs = read_json(TrainedDecoder(run.trainer, name).directory / "curves.json")
    curves = {mode: [(epoch["epoch"], epoch[f"{mode}_loss"]) for epoch in epochs] for mode in ("train", "valid")}
    return base64.b64encode(line_plot(curves, "Epoch", "Loss")).decode()


def html_report(run: Run, decodes: Sequence[AnyDecode], tables: Sequence[Table], notes: Sequence[str]) -> str:
    names = list(dict.fromkeys(decode.system for decode in decodes))
    members_by_set = defaultdict(list)
    for decode in decodes:
        members_by_set[decode.set].append(Member(decode.system, decode.view))
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["cell"] = cell_text
    return environment.from_string(Path(__file__).with_name("report.html").read_text()).render(
        intro=run.config.note,
        tables=tables,
        notes=notes,
        curves={name: _curves(run, name) for name in names if name in run.experiment.systems},
        analyses=(
            _analysis(run, name, set_name, members)
            for name in names
            for set_name, members in members_by_set.items()
            if any(member.system == name and member.view != ORACLE for member in members)
        ),
    )

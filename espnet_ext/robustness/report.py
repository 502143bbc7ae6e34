"""The benchmark's figures as tables and a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from espnet_ext.common.files import atomic, write_json, write_lines
from espnet_ext.recipe.report.table import Table, cell_text, interval_text
from espnet_ext.scoring.metric import RATE_NAMES


def _level(snr: float | None) -> str:
    return "clean" if snr is None else f"{snr:g} dB"


def tables(figures: Mapping[str, Any]) -> list[Table]:
    levels = [
        f"{name} {level:g} {'bits' if name == 'bit_crush' else 'dB'}" for name, level in figures["levels"].items()
    ]
    kinds = [
        f"{label} noise: {', '.join(figures[key]) or 'none, so it is not measured'}."
        for label, key in (("Real", "seen"), ("Unseen", "unseen"))
    ]
    stability = Table(
        "Unit edit distance in %",
        ["tokenizer", *levels, "mean", "units used", "bit/s", "entropy bit/s"],
        [
            [
                name,
                *own["conditions"].values(),
                own["ued"],
                f"{own['units_used']}/{own['units']}",
                round(own["bitrate"]),
                round(own["entropy_bitrate"]),
            ]
            for name, own in figures["tokenizers"].items()
        ],
        f"On {figures['utterances']} utterances. {' '.join(kinds)} A low UED counts only beside a high bitrate.",
    )
    if not (recognisers := figures["recognisers"]):
        return [stability]
    errors = Table(
        f"{RATE_NAMES[figures['unit']]} in %",
        ["model", "view", *(_level(one["snr"]) for one in next(iter(recognisers.values()))["errors"])],
        [
            [name, own["view"], *(f"{cell_text(e['wer'])} ({interval_text(e['wer_interval'])})" for e in own["errors"])]
            for name, own in recognisers.items()
        ],
        f"In {figures['wer_noise']} noise, with 95% intervals.",
    )
    counts = [[name, own["view"], *(e["suppressed"] for e in own["errors"])] for name, own in recognisers.items()]
    suppressed = Table("Utterances suppressed as non-speech", errors.header, counts, "In whole or in part.")
    return [stability, errors, *([suppressed] if any(any(cells[2:]) for cells in counts) else [])]


def write_report(figures: Mapping[str, Any], folder: Path) -> None:
    from espnet_ext.recipe.report.plots import line_plot

    write_json(folder / "robustness.json", figures)
    curves = {
        name: [(_level(e["snr"]), e["wer"]) for e in own["errors"]] for name, own in figures["recognisers"].items()
    }
    labels = f"SNR of {figures['wer_noise']} noise", f"{RATE_NAMES[figures['unit']]} %"
    if not curves:
        curves = {name: list(own["conditions"].items()) for name, own in figures["tokenizers"].items()}
        labels = "condition", "UED %"
    with atomic(folder / "robustness.png") as scratch:
        scratch.write_bytes(line_plot(curves, *labels))
    parts = ["# Robustness\n", *(table.markdown() for table in tables(figures)), f"![{labels[1]}](robustness.png)"]
    write_lines(folder / "robustness.md", parts)

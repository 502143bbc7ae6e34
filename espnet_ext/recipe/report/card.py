"""A packed model's card."""

from collections.abc import Sequence
from pathlib import Path

from espnet_ext.inference.pack import PackIndex
from espnet_ext.recipe.report.rows import Row, get_rate_name
from espnet_ext.recipe.report.table import Table, interval_text, markdown_text
from espnet_ext.recipe.run import Run
from espnet_ext.tokenizers.precomputed import PRECOMPUTED


def model_card(run: Run, name: str, index: PackIndex, rows: Sequence[Row]) -> str:
    header = ["set", "view", get_rate_name(rows), "95% interval", "CER"]
    results = [[r["set"], r["view"], r["wer"], interval_text(r["wer_interval"]), r["cer"]] for r in rows]
    if header[2] == "CER":
        header, results = header[:-1], [cells[:-1] for cells in results]
    models = [
        [Path(m["name"]).name if Path(m["name"]).is_absolute() else m["name"], m["digest"]] for m in index.base_models
    ]
    summary = (
        f"A speech recogniser with discrete tokens and an LLM, trained on {run.options.train_set}. Its views are "
        f"{', '.join(index.views)}. By default it uses {index.default_view}, the best on {run.options.valid_set}. "
        f"{run.config.note}"
    )
    usage = "```sh\nespnet-ext transcribe THIS_FOLDER speech.wav\n```\n"
    if any(run.experiment.tokenizers[name].kind == PRECOMPUTED for names in index.streams.values() for name in names):
        usage = "Views of precomputed units take no audio. Decode units with `./run.sh --trained`.\n"
    parts = [
        "---\npipeline_tag: automatic-speech-recognition\ntags:\n- espnet\n- espnet-ext\n---\n",
        f"# {markdown_text(name)}\n\n{markdown_text(summary.strip())}\n",
        usage,
        Table("Results", header, results, "Scored by sclite, in %.").markdown(),
        Table(
            "Base models", ["name", "digest"], models, "They are not in this folder, and keep their own licences."
        ).markdown(),
    ]
    return "\n".join(parts)

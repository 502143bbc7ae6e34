"""`robustness`."""

import json
import math
from pathlib import Path
from typing import Any

from espnet_ext.cli.arguments import Args, command, option
from espnet_ext.cli.scoring import add_metric_options
from espnet_ext.common.errors import UserError
from espnet_ext.common.progress import note


def robustness(args: Args) -> None:
    """Measure unit edit distance and WER under noise."""
    from espnet_ext.robustness.report import tables, write_report
    from espnet_ext.robustness.subjects import Subjects

    if not all(map(math.isfinite, args.snr)):
        raise UserError("--snr takes finite numbers of decibels")
    subjects = Subjects.of(args.model or ["."], args.expdir)
    folder = args.out or (subjects.run.exp if subjects.run else Path()) / "robustness"
    from espnet_ext.robustness.benchmark import Settings, run_benchmark

    settings = Settings(
        args.data,
        args.noise,
        args.unseen,
        args.snr,
        args.wer_noise,
        args.utterances,
        args.view,
        args.seed,
        args.device,
        args.unit,
        args.language,
    )
    figures = run_benchmark(subjects, settings)
    texts = (f"{table.title}\n{table.plain()}\n{table.caption}" for table in tables(figures))
    print(json.dumps(figures) if args.json else "\n\n".join(texts), flush=True)
    write_report(figures, folder)
    note(f"The tables and the plot are in {folder}")


def add_commands(commands: Any) -> None:
    parser = command(commands, "robustness", robustness)
    parser.add_argument(
        "model",
        nargs="*",
        metavar="MODEL",
        help="a packed model, a fitted tokenizer or a recipe (default: this folder)",
    )
    option(parser, "data", type=Path, nargs="+", default=[], metavar="INPUT", help="default: the recipe's test sets")
    option(parser, "noise", type=Path, metavar="DIR", help="noise clips, in a subfolder for each kind")
    option(parser, "unseen", nargs="+", default=[], metavar="KIND", help="default: the kinds that no model trained on")
    option(
        parser, "snr", type=float, nargs="*", default=[20, 10, 5, 0], metavar="DB", help="for the WER; none skips it"
    )
    option(
        parser,
        "wer-noise",
        metavar="NAME",
        help="gaussian, pink, brown, real or unseen (default; pink without --noise)",
    )
    option(parser, "utterances", type=int, metavar="N", help="measure on a seeded sample")
    option(parser, "view", help="a view, rover or joint (default: each model's best on its dev set)")
    add_metric_options(parser, None)
    option(parser, "seed", type=int, default=0)
    option(parser, "device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    option(parser, "expdir", type=Path, default=Path("exp"), help="a recipe's expdir")
    option(parser, "out", type=Path, metavar="DIR", help="default: robustness, in the expdir or here")
    option(parser, "json", action="store_true", help="print one JSON object")

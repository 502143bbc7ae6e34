"""`score`, `rover` and `validate`."""

import argparse
import json
from itertools import combinations
from pathlib import Path
from typing import Any

from espnet_ext.cli.arguments import Args, command, option
from espnet_ext.common.errors import UserError
from espnet_ext.common.progress import note


def score(args: Args) -> None:
    """Score Kaldi text with sclite; compare several hypotheses."""
    from espnet_ext.data.table import read_text
    from espnet_ext.recipe.report.table import Table, interval_text, p_text
    from espnet_ext.scoring.metric import RATE_NAMES, TOKEN_NAMES, check_length, resolve_metric
    from espnet_ext.scoring.sclite import match, pairs_of
    from espnet_ext.scoring.score import Score

    reference, hypotheses = read_text(args.ref), [read_text(path) for path in args.hyp]
    if not any(reference.values()):
        raise UserError(f"{args.ref} has no words to score against")
    for path, texts in zip([args.ref, *args.hyp], [reference, *hypotheses], strict=True):
        match(reference, texts, str(path))
        for utterance_id, text in texts.items():
            check_length(f"{path}: {utterance_id}", text)
    from espnet_ext.scoring.significance import compute_interval, compute_p_value

    metric = resolve_metric(args.unit, args.language, args.case_sensitive, reference.values())
    scores = [
        (str(path), Score.compute(pairs_of(reference, hypothesis), metric))
        for path, hypothesis in zip(args.hyp, hypotheses, strict=True)
    ]
    rows = [
        {
            "hyp": name,
            "unit": metric.unit,
            **result.summary(),
            "wer_interval": compute_interval([*result.tokens.values()]),
        }
        for name, result in scores
    ]
    tests = [(a, b, compute_p_value(x.tokens, y.tokens)) for (a, x), (b, y) in combinations(scores, 2)]
    if args.json:
        compared = [{"first": a, "second": b, "p": p} for a, b, p in tests]
        print(json.dumps({"systems": rows, "comparisons": compared} if tests else rows[0]))
        return
    keys = ["hyp", "utterances", "words", "sub", "del", "ins", "wer"]
    header = [*keys[:2], TOKEN_NAMES[metric.unit], *keys[3:-1], f"{RATE_NAMES[metric.unit]} %", "95% interval"]
    cells = [[*(row[key] for key in keys), interval_text(row["wer_interval"])] for row in rows]
    if metric.unit != "char":
        header.append("CER % (spaces count)" if metric.unit == "word" else "CER %")
        cells = [[*row_cells, row["cer"]] for row_cells, row in zip(cells, rows, strict=True)]
    print(Table("", header, cells).plain())
    if tests:
        print(
            "\n"
            + Table("", ["first", "second", "p (permutation test)"], [[a, b, p_text(p)] for a, b, p in tests]).plain()
        )


def rover(args: Args) -> None:
    """Combine hypotheses with SCTK's rover. A tie goes to the earliest file."""
    from espnet_ext.data.table import table_lines
    from espnet_ext.scoring import rover as voting
    from espnet_ext.scoring.metric import check_length, resolve_metric
    from espnet_ext.scoring.sclite import match

    if args.conf and len(args.conf) != len(args.hyp):
        raise UserError(f"--conf needs one file for each hypothesis: got {len(args.conf)} for {len(args.hyp)}")
    decodes = [voting.read_decode(*files) for files in zip(args.hyp, args.conf or [None] * len(args.hyp), strict=True)]
    everything = {key: "" for decode in decodes for key in decode}
    if not everything:
        raise UserError("the hypotheses list no utterances")
    for path, decode in zip(args.hyp, decodes, strict=True):
        match(everything, dict.fromkeys(decode, ""), str(path))
        for utterance_id, hypothesis in decode.items():
            check_length(f"{path}: {utterance_id}", " ".join(hypothesis.words))
    texts = (" ".join(hypothesis.words) for decode in decodes for hypothesis in decode.values())
    metric = resolve_metric(args.unit, args.language, args.case_sensitive, texts)
    settings = voting.Voting(args.method, args.alpha, args.null_conf, metric.unit, metric.language)
    print(*table_lines(voting.texts_of(voting.rover(decodes, settings, args.case_sensitive))), sep="\n")


def validate(args: Args) -> None:
    """List every problem of a Kaldi data directory, with file and line."""
    from espnet_ext.data.directory import DataDirectory
    from espnet_ext.data.validation import validate_directory

    note(f"{args.data_dir}: {validate_directory(DataDirectory(args.data_dir))} utterances, no problems")


def add_metric_options(parser: argparse.ArgumentParser, default_unit: str | None) -> None:
    option(
        parser,
        "unit",
        type=str.lower,
        choices=["auto", "word", "char", "mixed"],
        default=default_unit,
        help="auto takes characters for scripts without spaces, and words for others",
    )
    option(parser, "language", metavar="CODE", help="an ISO 639 code such as tr, for its casing rules")


def add_commands(commands: Any) -> None:
    scorer = command(commands, "score", score)
    scorer.add_argument("ref", type=Path, metavar="REF")
    scorer.add_argument("hyp", type=Path, nargs="+", metavar="HYP")
    option(scorer, "json", action="store_true", help="print one JSON object")

    voter = command(commands, "rover", rover)
    voter.add_argument("hyp", type=Path, nargs="+", metavar="HYP")
    option(
        voter, "conf", type=Path, nargs="+", action="extend", metavar="FILE", help="lines 'utt c1 c2 ...' for each HYP"
    )
    option(voter, "method", default="avgconf", help="avgconf (default), meth1 or maxconf")
    option(voter, "alpha", type=float, default=1.0, help="weight of the vote count against confidence (default 1)")
    option(voter, "null-conf", type=float, default=0.0, help="confidence of a gap (default 0)")
    for parser in (scorer, voter):
        add_metric_options(parser, "auto")
        option(parser, "case-sensitive", action="store_true", help="tell upper from lower case")

    command(commands, "validate", validate).add_argument("data_dir", type=Path, metavar="DATA_DIR")

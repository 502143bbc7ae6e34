"""`init`, `new-recipe`, `prepare-data`, `status` and `check-tokenizer`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from espnet_ext.cli.arguments import Args, command, option
from espnet_ext.common.errors import UserError
from espnet_ext.common.progress import note

_ROLES = ("audio", "text", "speaker", "id", "start", "end", "duration", "channel", "split")


def init(args: Args) -> None:
    """Copy a shipped recipe out of the package."""
    from espnet_ext.recipe.shipped import copy_recipe

    copy_recipe(args.recipe, args.directory)
    note(f"Run it with {args.directory / 'run.sh'}")


def _build_corpus_options(args: Args) -> Any:
    from espnet_ext.data.corpus.items import CorpusOptions
    from espnet_ext.data.normalize import parse_language

    try:
        "".encode(args.encoding or "utf-8")
    except (LookupError, UnicodeError) as error:
        raise UserError(f"--encoding {args.encoding}: expected a text encoding, such as cp1252 or gb18030") from error
    columns = {role: name.strip() for role in _ROLES if (name := getattr(args, f"{role}_column")) is not None}
    language = parse_language(args.language) if args.language else None
    return CorpusOptions(columns, args.audio_root, args.keep_text, language, args.encoding, args.resplit)


def prepare_data(args: Args) -> None:
    """Write the Kaldi data directories train, dev and test from a corpus."""
    from espnet_ext.data.corpus.preparation import prepare_corpus

    prepare_corpus(args.source, args.datadir, _build_corpus_options(args))


def new_recipe(args: Args) -> None:
    """Write a runnable recipe for your own corpus."""
    from espnet_ext.recipe.new_recipe import write_recipe

    write_recipe(args.directory, args.source, _build_corpus_options(args))
    note(f"Run it with {args.directory / 'run.sh'}")


def status(args: Args) -> None:
    """Show what a recipe has built, what is stale, and why.

    It goes by the options of the expdir's last run, and by today's config and data.
    """
    from espnet_ext.recipe.report.table import Table
    from espnet_ext.recipe.status import current_run, status_rows

    os.chdir(args.recipe)
    rows = status_rows(current_run(args.expdir, args.config, args.set))
    print(json.dumps(rows) if args.json else Table("", list(rows[0]), [list(row.values()) for row in rows]).plain())


def check_tokenizer(args: Args) -> None:
    """Check that a tokenizer of your own keeps the contract."""
    from espnet_ext.data.table import read_text
    from espnet_ext.inference.inputs import utterances_in
    from espnet_ext.recipe.yaml_file import parse_yaml
    from espnet_ext.tokenizers.base import Corpus
    from espnet_ext.tokenizers.conformance import check_conformance

    sys.path += [str(Path.cwd()), str(Path("local").absolute())]
    text = {
        key: line
        for folder in args.input
        if (folder / "text").is_file()
        for key, line in read_text(folder / "text").items()
    }
    corpus = Corpus(utterances_in(args.input), 0, text)
    for passed in check_conformance(args.tokenizer, parse_yaml(args.conf, "--conf"), corpus):
        print(f"ok: {passed}")


def add_commands(commands: Any) -> None:
    copier = command(commands, "init", init)
    copier.add_argument("recipe", metavar="RECIPE", help="demo, an4, librispeech, ljspeech, loquacious or TEMPLATE")
    copier.add_argument("directory", type=Path, metavar="DIR")

    maker = command(commands, "new-recipe", new_recipe)
    maker.add_argument("directory", type=Path, metavar="DIR")
    preparer = command(commands, "prepare-data", prepare_data)
    preparer.add_argument("datadir", type=Path, metavar="DATADIR")
    for parser in (maker, preparer):
        option(parser, "from", dest="source", type=Path, required=True, help="a manifest, or a corpus's directory")
        for role in _ROLES:
            option(parser, f"{role}-column", metavar="NAME", help=f"the {role} column's name or number; '' for none")
        option(parser, "audio-root", type=Path, metavar="DIR", help="where relative audio paths start")
        option(parser, "encoding", metavar="NAME", help="the encoding of manifests and transcripts, if not UTF-8")
        option(parser, "language", metavar="CODE", help="an ISO 639 code such as tr, for the casing rules")
        option(parser, "keep-text", action="store_true", help="keep letter case, punctuation and tags")
        option(parser, "resplit", action="store_true", help="ignore the corpus's own train, dev and test sets")

    viewer = command(commands, "status", status)
    viewer.add_argument("recipe", type=Path, nargs="?", default=Path(), metavar="RECIPE_DIR")
    option(viewer, "expdir", type=Path, default=Path("exp"))
    option(viewer, "config", type=Path, help="another config to compare with")
    option(viewer, "set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="further changes to try")
    option(viewer, "json", action="store_true")

    checker = command(commands, "check-tokenizer", check_tokenizer)
    checker.add_argument("tokenizer", metavar="TOKENIZER", help="a registered name or module:Class")
    checker.add_argument("input", type=Path, nargs="+", metavar="INPUT", help="speech to fit and try it on")
    option(checker, "conf", default="{}", metavar="YAML", help="its tokenizer_conf, such as '{clusters: 50}'")

"""`transcribe`, `tokenize`, `export-units` and `import-units`."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from espnet_ext.cli.arguments import Args, command, option
from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.progress import note, progress
from espnet_ext.inference.formats import FORMATS


def _inputs(args: Args) -> tuple[Sequence[Any], dict[str, Any]]:
    """The utterances and the arguments that open the model, checked before torch is imported."""
    from espnet_ext.inference.inputs import utterances_in
    from espnet_ext.inference.pack import find_pack

    if bad := [text for text in args.base_model if "=" not in text]:
        raise UserError(f"--base-model {bad[0]}: expected NAME=FOLDER")
    opening = {
        "model_tag": find_pack(args.pack)[0],
        "view": args.view,
        "device": args.device,
        "precision": args.precision,
    }
    return utterances_in(args.input), opening | {"base_models": dict(text.split("=", 1) for text in args.base_model)}


def _readable(utterances: Sequence[Any], results: Iterable[Any], label: str) -> Iterator[tuple[str, Any]]:
    """Names each bad file as it comes, and fails only when the rest are done."""
    failed = []
    for utterance, result in zip(utterances, progress(results, label, len(utterances)), strict=True):
        if isinstance(result, UserError):
            note(f"espnet-ext: {utterance.id}: {result}")
            failed.append(utterance.id)
        else:
            yield utterance.id, result
    if failed:
        raise UserError(f"{len(failed)} of {len(utterances)} inputs could not be read: {some_of(failed)}")


def transcribe(args: Args) -> None:
    """Recognise speech with a packed model."""
    utterances, opening = _inputs(args)
    from espnet_ext.inference.speech2text import Speech2Text

    for key, transcript in _readable(
        utterances, Speech2Text.from_pretrained(**opening).each(utterances), "transcribing"
    ):
        print(*FORMATS[args.format](key, transcript), sep="\n", flush=True)
        if suppressed := transcript.suppressed_segments:
            spans = some_of([f"{segment.start:.1f}-{segment.end:.1f} s" for segment in suppressed])
            note(f"espnet-ext: {key}: suppressed as non-speech: {spans}")


def tokenize(args: Args) -> None:
    """Print a packed model's frame-level units."""
    utterances, opening = _inputs(args)
    from espnet_ext.inference.speech2units import Speech2Units

    _write_units(args, _readable(utterances, Speech2Units.from_pretrained(**opening).each(utterances), "tokenizing"))


def export_units(args: Args) -> None:
    """Print the units that stage 4 made, such as dump/units/hubert/train."""
    from espnet_ext.data.sequences import Sequences

    if not (args.directory / "sequences.json").is_file():
        raise UserError(f"{args.directory} holds no units: give <dumpdir>/units/<tokenizer>/<set>")
    _write_units(args, Sequences(args.directory).items())


def import_units(args: Args) -> None:
    """Write a data directory's units.NAME from fairseq's .km or ESPnet's label files."""
    from espnet_ext.data import unit_import

    unit_import.import_units(args.name, args.labels, args.data_dir, args.manifest, args.sample_rate, args.frame_rate)


def _write_units(args: Args, rows: Iterable[tuple[str, Any]]) -> None:
    from espnet_ext.data.export import unit_line, write_ark

    if args.ark:
        write_ark(args.ark, rows)
        return
    for key, units in rows:
        print(unit_line(key, units, args.format))


def _add_model_arguments(parser: argparse.ArgumentParser, view_help: str) -> None:
    parser.add_argument("pack", metavar="PACK", help="a packed model's folder or Hugging Face id")
    parser.add_argument("input", type=Path, nargs="+", metavar="INPUT", help="audio file, wav.scp or data directory")
    option(parser, "view", help=view_help)
    option(parser, "device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    option(parser, "precision", help="auto, fp32, bf16 or fp16 (default: the recipe's setting)")
    option(parser, "base-model", action="append", default=[], metavar="NAME=FOLDER", help="where a base model is now")


def add_commands(commands: Any) -> None:
    transcriber = command(commands, "transcribe", transcribe)
    _add_model_arguments(transcriber, "a view, rover or joint (default: the best on the dev set)")
    option(transcriber, "format", choices=list(FORMATS), default="text", help="default: Kaldi text")

    tokenizer, exporter = command(commands, "tokenize", tokenize), command(commands, "export-units", export_units)
    _add_model_arguments(tokenizer, "the tokenizer, if the model has several")
    exporter.add_argument("directory", type=Path, metavar="UNITS_DIR")
    for parser in (tokenizer, exporter):
        option(
            parser,
            "format",
            choices=["text", "asr2"],
            default="text",
            help="numbers, or the characters of ESPnet's asr2",
        )
        option(
            parser, "ark", type=Path, metavar="FILE.ark", help="write this Kaldi archive and an .scp beside it instead"
        )

    importer = command(commands, "import-units", import_units)
    importer.add_argument("name", metavar="NAME", help="the precomputed tokenizer's name in the config")
    importer.add_argument("labels", type=Path, nargs="+", metavar="LABELS", help="a label file, or its shards")
    importer.add_argument("data_dir", type=Path, metavar="DATA_DIR")
    option(importer, "manifest", type=Path, metavar="FILE.tsv", help="fairseq's manifest (default: beside the .km)")
    option(importer, "sample-rate", type=int, default=16000, metavar="HZ", help="of the manifest (default: 16000)")
    option(importer, "frame-rate", type=float, metavar="HZ", help="units per second, from which to write utt2dur")

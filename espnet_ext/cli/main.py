"""Dispatches to a subcommand. Each imports what it needs only when it runs, so that the quick ones stay quick."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from espnet_ext import __version__
from espnet_ext.cli import driver, models, recipes, robustness, scoring
from espnet_ext.common.errors import UserError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="espnet-ext", description="Speech recognition with discrete tokens and an LLM."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (models, robustness, scoring, recipes, driver):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Kaldi recipes run under LC_ALL=C.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(args.run(args) or 0)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        print(f"espnet-ext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

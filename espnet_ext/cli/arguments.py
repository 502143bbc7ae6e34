"""What the subcommands' parsers share."""

import argparse
from collections.abc import Callable
from typing import Any

Args = argparse.Namespace


def command(commands: Any, name: str, run: Callable[[Args], int | None]) -> argparse.ArgumentParser:
    """The first line of `run`'s docstring is the command's summary."""
    summary = (run.__doc__ or "").splitlines()[0]
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=run.__doc__, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def option(parser: argparse.ArgumentParser, name: str, **settings: Any) -> None:
    """As in Kaldi, an option's name takes '-' or '_'."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]), **settings)

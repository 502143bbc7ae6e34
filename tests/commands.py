"""Runs the command in this process, and recipes through their run.sh."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from espnet_ext.cli.main import main

ROOT = Path(__file__).parents[1]


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def ok(self):
        assert self.status == 0, self.err
        return self.out

    @property
    def refusal(self):
        assert self.status != 0
        assert "Traceback" not in self.err
        return self.err


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), contextlib.chdir(Path.cwd()):
        status = main([str(argument) for argument in arguments])
    return Done(status, out.getvalue(), err.getvalue())


def environment(**variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | {name: str(value) for name, value in variables.items()}


def shell(*command, cwd="/", **variables):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment(**variables)
    )
    return Done(done.returncode, done.stdout, done.stderr)


def table_of(text):
    return dict([*line.split(None, 1), ""][:2] for line in text.splitlines())

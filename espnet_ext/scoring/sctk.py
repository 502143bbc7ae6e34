"""Finding and running SCTK's programs."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from espnet_ext.common.errors import UserError

_DEBIAN = "/usr/lib/sctk/bin"


@cache
def _folder() -> Path:
    """The folder of sclite, where its siblings are too: other programs on the PATH are also called rover."""
    places = [os.environ.get("PATH", ""), _DEBIAN, f"{sys.prefix}/bin"]
    if not (found := shutil.which("sclite", path=os.pathsep.join(places))):
        raise UserError(
            "SCTK (sclite and rover) is not installed. "
            "Install it with 'apt-get install sctk' or 'conda install -c conda-forge sctk'."
        )
    return Path(found).resolve().parent


def require_sctk() -> None:
    _folder()


def run_sctk(program: str, arguments: list[str], directory: str) -> str:
    done = subprocess.run([_folder() / program, *arguments], cwd=directory, input=b"", capture_output=True)
    if done.returncode:
        cause = (done.stderr or done.stdout).decode(errors="replace").strip()[-500:]
        raise UserError(f"SCTK's {program} failed with status {done.returncode}: {cause}")
    return done.stdout.decode(errors="replace")

"""The recipes that come with the package."""

import shlex
import shutil
import sysconfig
from pathlib import Path

from espnet_ext.common.errors import UserError, unknown

_MADE_BY_RUNS = shutil.ignore_patterns("data", "dump", "exp", "downloads", "__pycache__")


def _recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    root = package / "egs2" if (package / "egs2").is_dir() else package.parent / "egs2"  # A wheel, or a checkout.
    return {folder.parent.name: folder for folder in root.glob("*/asr2")}


def require_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists and is not empty")


def copy_recipe(name: str, directory: Path) -> None:
    if name not in (recipes := _recipes()):
        raise unknown("recipe", name, recipes)
    require_empty(directory)
    shutil.copytree(recipes[name], directory, ignore=_MADE_BY_RUNS, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for script in (directory / "run.sh", directory / "local" / "data.sh"):
        script.chmod(0o755)
    (directory / "path.sh").write_text(
        "# shellcheck shell=bash\n# Puts espnet-ext on the PATH: the installation that made this recipe.\n"
        f"export PATH={shlex.quote(sysconfig.get_path('scripts'))}:$PATH\n"
    )

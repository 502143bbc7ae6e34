"""What is built, what is stale, and why."""

import os
from pathlib import Path

from espnet_ext.recipe.plan import plan
from espnet_ext.recipe.run import LAST_STAGE, Run


def current_run(expdir: Path, config: Path | None, overrides: list[str]) -> Run:
    """The last run's options, with today's config and data."""
    last = Run.last_in(expdir).options
    changes = {"config": config or last.config, "overrides": last.overrides + overrides, "expdir": expdir.absolute()}
    recipe = Path.cwd() if Path("run.sh").is_file() else last.recipe
    os.chdir(recipe)
    return Run(last.model_copy(update=changes | {"recipe": recipe, "stage": 1, "stop_stage": LAST_STAGE}))


def status_rows(run: Run) -> list[dict[str, object]]:
    return [
        {
            "stage": artifact.stage,
            "artifact": run.shown(artifact.directory),
            "state": "built" if artifact.built else "stale" if artifact.manifest.exists() else "missing",
            "why": artifact.state.reason if artifact.manifest.exists() else "",
        }
        for artifact in plan(run)
    ]

"""All the artifacts of a run, in an order in which they can be built."""

from collections.abc import Iterator

from espnet_ext.recipe.artifact import Artifact
from espnet_ext.recipe.run import LAST_STAGE, Run
from espnet_ext.recipe.stages.pack import PackedModel
from espnet_ext.recipe.stages.probe import LayerProbe
from espnet_ext.recipe.stages.results import Results
from espnet_ext.recipe.stages.scores import scored_names, scores_of
from espnet_ext.recipe.stages.sets import CheckedSet


def needs(artifact: Artifact) -> list[Artifact]:
    return [source.artifact for source in artifact.inputs().values()] + artifact.also_needs()


def _goals(run: Run) -> Iterator[Artifact]:
    yield from (CheckedSet(run, name) for name in run.sets)
    if run.trainer is run:
        yield from (LayerProbe(run, name) for name in run.config.probe.encoders)
    yield from (score for name in scored_names(run) for score in scores_of(run, name))
    if run.options.stop_stage >= Results.stage:
        yield Results(run)
    if run.trainer is run:
        yield from (PackedModel(run, name) for name in run.systems)


def plan(run: Run, last_stage: int = LAST_STAGE) -> list[Artifact]:
    """Systems that need the same tokens reach the same artifact, so it is listed once."""
    ordered: dict[Artifact, None] = {}

    def visit(artifact: Artifact) -> None:
        if artifact not in ordered:
            for needed in needs(artifact):
                visit(needed)
            ordered[artifact] = None

    for goal in _goals(run):
        visit(goal)
    return sorted((one for one in ordered if one.stage <= last_stage), key=lambda artifact: artifact.stage)

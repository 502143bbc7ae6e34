"""What is checked before any long work: programs, models, and the inputs of the first stage."""

import shutil

from espnet_ext.common.errors import UserError
from espnet_ext.common.files import write_json
from espnet_ext.recipe.artifact import Artifact
from espnet_ext.recipe.plan import plan
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.decoders import TrainedDecoder
from espnet_ext.recipe.stages.probe import LayerProbe
from espnet_ext.recipe.stages.tokenizers import FittedTokenizer
from espnet_ext.scoring.sctk import require_sctk
from espnet_ext.views.stream import count_atoms


def check_tools(run: Run) -> None:
    """Needs no data, so it can come before a corpus is downloaded."""
    stop, experiment = run.options.stop_stage, run.experiment
    if stop >= 8:
        require_sctk()
    if run.trainer is not run or stop < FittedTokenizer.stage:
        return
    streams = {name: experiment.streams[name] for system in run.systems for name in experiment.systems[system].streams}
    for name, stream in streams.items():
        # A plug-in's number of units is known only once it is fitted.
        clusters = [run.config.kmeans.clusters if experiment.tokenizers[t].encoders else 0 for t in stream.tokenizers]
        if stream.bpe.pieces < count_atoms(clusters):
            raise UserError(f"bpe.pieces is {stream.bpe.pieces}, but {name} needs at least {count_atoms(clusters)}")
    if stop >= TrainedDecoder.stage:
        for system in run.systems:
            TrainedDecoder(run, system).options()
    if any(experiment.systems[system].augment.noisy_copies for system in run.systems):
        run.config.noise.clips()
    tokenizers = [FittedTokenizer(run, name) for stream in streams.values() for name in stream.tokenizers]
    for artifact in (*tokenizers, *(LayerProbe(run, name) for name in run.config.probe.encoders)):
        artifact.options()
    unfitted = [
        run.config.encoders[name] for one in tokenizers if not one.manifest.exists() for name in one.plan.encoders
    ]
    for upstream, checkpoint in {(e.upstream, e.checkpoint) for e in unfitted if not e.in_transformers_layout}:
        from espnet_ext.tokenizers.encoders.upstream_loading import load_upstream

        load_upstream(str(upstream), checkpoint)  # Only S3PRL knows where its weights come from.


def begin(run: Run) -> int:
    """Takes the state of all inputs, saves the run, and returns the first stage with work to do."""
    pending = [artifact for artifact in plan(run, run.options.stop_stage) if not artifact.built]
    for artifact in pending:
        if artifact.run is not run:
            raise UserError(f"{_described(artifact)}: finish stage {artifact.stage} of the recipe that --trained names")
        if artifact.stage < run.options.stage:
            raise UserError(f"{_described(artifact)}: run stage {artifact.stage} first (--stage {artifact.stage})")
    shutil.rmtree(Run.file_in(run.exp).with_name("rounds"), ignore_errors=True)
    write_json(Run.file_in(run.exp), run.saved())
    return pending[0].stage if pending else run.options.stop_stage + 1


def _described(artifact: Artifact) -> str:
    state = f"is stale ({artifact.state.reason})" if artifact.manifest.exists() else "is missing"
    return f"{Run.shown(artifact.directory)} {state}"

"""Stage 9, second half: the reports, at the top of the expdir."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from espnet_ext.common.errors import UserError
from espnet_ext.recipe.artifact import MANIFEST, Input, Whole
from espnet_ext.recipe.stages.combinations import AnyDecode, decodes_of
from espnet_ext.recipe.stages.scores import Scored, list_decodes, scored_names
from espnet_ext.scoring.score import SCORE_DIRECTORIES


def _get_label(decode: AnyDecode) -> str:
    return f"{decode.system}/{decode.view}/{decode.set}"


def _explain_staleness(decode: AnyDecode) -> str | None:
    """Why a decode of an earlier run no longer matches its inputs, or None if it does."""
    try:
        return None if decode.built else decode.state.reason or "it is missing"
    except UserError as error:  # Its data directory or base model is gone.
        return str(error)


@dataclass(frozen=True)
class Results(Whole):
    stage = 9

    @property
    def directory(self) -> Path:
        return self.run.exp

    @property
    def manifest(self) -> Path:
        return self.run.exp / ".results.json"

    @property
    def workspace(self) -> Path:
        return self.run.exp / ".run" / super().workspace.name

    def _find_scored_labels(self) -> list[str]:
        """`system/view/set` of every decode in the expdir that some run has scored."""
        manifests = self.run.exp.glob(f"*/decode/*/*/{SCORE_DIRECTORIES['wer']}/{MANIFEST}")
        return sorted("/".join(manifest.parts[index] for index in (-6, -4, -3)) for manifest in manifests)

    def _select_decodes(self) -> tuple[list[AnyDecode], dict[str, str]]:
        """This run's decodes with the valid ones of earlier runs, and the reason why each other one is omitted."""
        run, scored_labels = self.run, self._find_scored_labels()
        required = {decode for name in scored_names(run) for decode in list_decodes(run, name)}
        set_names = dict.fromkeys([*run.held_out_sets, *sorted(label.split("/")[2] for label in scored_labels)])
        names = [*run.config.systems, *run.config.combinations]
        selected, omitted = [], dict.fromkeys(scored_labels, "it is not in this config")
        for decode in (
            decode for set_name in set_names for name in names for decode in decodes_of(run, name, set_name)
        ):
            label = _get_label(decode)
            if decode not in required and label not in omitted:
                continue
            if decode not in required and (reason := _explain_staleness(decode)):
                omitted[label] = reason
            else:
                selected.append(decode)
                omitted.pop(label, None)
        return selected, omitted

    def options(self) -> dict[str, Any]:
        run, (decodes, omitted) = self.run, self._select_decodes()
        return {
            "decodes": list(map(_get_label, decodes)),
            "omitted": list(omitted),
            "scoring": run.config.scoring.plain(),
            "dev": run.options.valid_set,
            "note": run.config.note,
        }

    def inputs(self) -> dict[str, Input]:
        decodes, _ = self._select_decodes()
        scores = [Scored(self.run, decode, rate) for decode in decodes for rate in SCORE_DIRECTORIES]
        return {str(artifact.directory.relative_to(self.run.exp)): Input(artifact) for artifact in (*scores, *decodes)}

    def fill(self, workspace: Path) -> None:
        from espnet_ext.recipe.report.writing import write_reports

        write_reports(self.run, *self._select_decodes(), workspace)

    def _replace_with(self, copy: Path) -> None:
        for file in sorted(copy.iterdir(), key=lambda file: file.name == self.manifest.name):
            file.replace(self.run.exp / file.name)
        copy.rmdir()

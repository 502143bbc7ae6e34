"""Stage 8: tune ROVER on the dev set, and combine any list of decodes by ROVER and by the oracle."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from espnet_ext.common.files import read_json, write_json
from espnet_ext.data.table import read_text, write_table
from espnet_ext.recipe.artifact import Input, Whole
from espnet_ext.recipe.methods import ORACLE, ROVER, Member
from espnet_ext.recipe.run import Run
from espnet_ext.recipe.stages.decoders import DecodedView, decode_directory
from espnet_ext.recipe.stages.sets import CheckedSet
from espnet_ext.scoring.counts import total
from espnet_ext.scoring.rover import Decode, Voting, read_decode, rover, texts_of, write_decode
from espnet_ext.scoring.sclite import pairs_of
from espnet_ext.scoring.score import count_errors, oracle
from espnet_ext.scoring.tuning import grid_errors, voting_grid


def _decodes(run: Run, combination: str, name: str) -> dict[str, Input]:
    members = run.experiment.combinations[combination]
    return {"/".join(member): Input(DecodedView(run, *member, name)) for member in members}


def _read(run: Run, member: Member, name: str) -> Decode:
    directory = decode_directory(run, *member, name)
    return read_decode(directory / "text", directory / "confidence")


@dataclass(frozen=True)
class RoverTuning(Whole):
    combination: str
    stage = 8

    @property
    def directory(self) -> Path:
        return self.run.exp / self.combination / "rover_tuning"

    def options(self) -> dict[str, Any]:
        return {"rover": self.run.config.rover.plain(), "scoring": self.run.config.scoring.get_metric_fields()}

    def inputs(self) -> dict[str, Input]:
        dev = self.run.options.valid_set
        return _decodes(self.run, self.combination, dev) | {"dev text": Input(CheckedSet(self.run, dev), "text")}

    def fill(self, workspace: Path) -> None:
        run, dev = self.run, self.run.options.valid_set
        reference = CheckedSet(run, dev).table("text")
        metric = run.config.scoring.resolve_metric(reference.values())
        decodes = {member: _read(run, member, dev) for member in run.experiment.combinations[self.combination]}
        alone = {
            member: total(count_errors(pairs_of(reference, texts_of(decode)), metric).values()).errors
            for member, decode in decodes.items()
        }
        order = sorted(decodes, key=alone.__getitem__)  # Ties in a vote go to the first.
        grid = voting_grid(run.config.rover.methods, run.config.rover.grid_steps, metric)
        errors = grid_errors(reference, [decodes[member] for member in order], grid, metric)
        best = grid[errors.index(min(errors))]
        choice = {"order": order, "voting": asdict(best), "case_sensitive": metric.case_sensitive}
        write_json(workspace / "choice.json", choice)
        write_json(workspace / "grid.json", [asdict(v) | {"errors": e} for v, e in zip(grid, errors, strict=True)])

    @property
    def choice(self) -> dict[str, Any]:
        return dict(read_json(self.directory / "choice.json"))


@dataclass(frozen=True)
class Rover(Whole):
    system: str
    set: str
    view = ROVER
    stage = 8

    @property
    def directory(self) -> Path:
        return decode_directory(self.run, self.system, self.view, self.set)

    def inputs(self) -> dict[str, Input]:
        tuning = Input(RoverTuning(self.run.trainer, self.system), "choice.json")
        return _decodes(self.run, self.system, self.set) | {"tuning": tuning}

    def fill(self, workspace: Path) -> None:
        choice = RoverTuning(self.run.trainer, self.system).choice
        decodes = [_read(self.run, Member(*member), self.set) for member in choice["order"]]
        write_decode(workspace, rover(decodes, Voting(**choice["voting"]), choice["case_sensitive"]))


@dataclass(frozen=True)
class Oracle(Whole):
    system: str
    set: str
    view = ORACLE
    stage = 8

    @property
    def directory(self) -> Path:
        return decode_directory(self.run, self.system, self.view, self.set)

    def options(self) -> dict[str, Any]:
        return {"scoring": self.run.config.scoring.get_metric_fields()}

    def inputs(self) -> dict[str, Input]:
        return _decodes(self.run, self.system, self.set) | {"text": Input(CheckedSet(self.run, self.set), "text")}

    def fill(self, workspace: Path) -> None:
        texts = [
            read_text(one.artifact.directory / "text") for one in _decodes(self.run, self.system, self.set).values()
        ]
        reference = CheckedSet(self.run, self.set).table("text")
        metric = self.run.config.scoring.resolve_metric(reference.values())
        write_table(workspace / "text", oracle(reference, texts, metric))


AnyDecode = DecodedView | Rover | Oracle


def decodes_of(run: Run, name: str, set_name: str) -> list[AnyDecode]:
    """Of a system, or of a combination of systems."""
    system = run.experiment.systems.get(name)
    views: list[AnyDecode] = [DecodedView(run, name, view, set_name) for view in (system.searches if system else ())]
    if name in run.experiment.combinations:
        return [*views, Rover(run, name, set_name), Oracle(run, name, set_name)]
    return views

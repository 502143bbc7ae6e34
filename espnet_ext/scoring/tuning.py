"""ROVER's settings from a dev set: rover aligns once, and NumPy repeats its vote for every setting."""

import re
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from espnet_ext.common.errors import UserError
from espnet_ext.common.parallel import ordered_map
from espnet_ext.scoring.metric import WORD_METRIC, Metric
from espnet_ext.scoring.rover import Ballot, Decode, Voting, key_chunks
from espnet_ext.scoring.sclite import Pair, align

_GAP, _ANCHOR = -1, -2
_ARC = re.compile(r'<attrib tag="(\S+)" \S+ \S+ conf="(\S+)"')


def voting_grid(methods: Sequence[str], steps: int, metric: Metric = WORD_METRIC) -> list[Voting]:
    """Plain majority comes first, so that it wins whenever the dev set shows nothing better."""
    values = [round(step / (steps - 1), 6) for step in range(steps)]
    return [
        Voting(method, alpha, null, metric.unit, metric.language)
        for alpha, method, null in product(values[::-1], methods, values)
    ]


class _Network:
    """rover's word network: a row for each slot and a column for each arc, in the order that breaks ties."""

    def __init__(self, ballot: Ballot, systems: int) -> None:
        dump = ballot.run("-m", "putat")
        segments = np.array(re.findall(r"<putative_tag file=u(\d+)", dump), int)
        self.owners = np.array(ballot.utterance_indices)[segments]
        arcs = _ARC.findall(dump)
        if len(arcs) != systems * len(self.owners) or len(np.unique(segments)) != len(ballot.utterance_indices):
            raise UserError("rover's word network is incomplete")
        codes = [int(word[1:]) if word[0] == "w" else _GAP if word == "@" else _ANCHOR for word, _ in arcs]
        self.words = np.array(codes).reshape(-1, systems)
        self.open = np.flatnonzero((self.words != self.words[:, :1]).any(1))
        self.choices = self.words[self.open]
        # rover reads confidences in single precision, and computes with them in double.
        self.confidences = np.array([value for _, value in arcs], "f4").astype(float).reshape(-1, systems)[self.open]
        self.agree = self.choices[:, :, None] == self.choices[:, None, :]

    def vote(self, voting: Voting) -> NDArray[np.int64]:
        """The winner of each contested slot. Sums run in rover's order, so that ties fall as they do there."""
        confidences = np.where(self.choices == _GAP, voting.null_confidence, self.confidences)
        support, votes = self.agree * confidences[:, None, :], self.agree.sum(2)
        weight = 1 - voting.alpha
        if voting.method == "maxconf":
            evidence = weight * support.max(2)
        elif voting.method == "meth1":
            evidence = weight * (support.cumsum(2)[:, :, -1] / votes)
        else:
            evidence = weight * support.cumsum(2)[:, :, -1] / confidences.cumsum(1)[:, -1:]
        best = (voting.alpha * (votes / votes.shape[1]) + evidence).argmax(1)
        winners: NDArray[np.int64] = self.choices[np.arange(len(best)), best]
        return winners


def _outcomes(ballot: Ballot, systems: int, grid: Sequence[Voting]) -> list[tuple[str, str, list[int]]]:
    """Each distinct result for an utterance, as (id, text, the settings that give it)."""
    network = _Network(ballot, systems)
    winners = np.stack([network.vote(voting) for voting in grid])
    slots = np.searchsorted(network.owners, np.arange(len(ballot.keys) + 1))
    contested = np.searchsorted(network.open, slots)
    outcomes = []
    for number, key in enumerate(ballot.keys):
        own = slice(contested[number], contested[number + 1])
        words, places = network.words[slots[number] : slots[number + 1], 0].copy(), network.open[own] - slots[number]
        groups: dict[bytes, list[int]] = {}
        for setting, chosen in enumerate(winners[:, own]):
            groups.setdefault(chosen.tobytes(), []).append(setting)
        for settings in groups.values():
            words[places] = winners[settings[0], own]
            outcomes.append((key, " ".join(ballot.spellings[number][word] for word in words[words >= 0]), settings))
    return outcomes


def grid_errors(
    reference: Mapping[str, str], decodes: Sequence[Decode], grid: Sequence[Voting], metric: Metric = WORD_METRIC
) -> list[int]:
    """The errors that rover and sclite would give at each setting. sclite scores each distinct result once."""

    def errors_in(keys: Sequence[str]) -> NDArray[np.int64]:
        outcomes = _outcomes(Ballot(decodes, keys, metric), len(decodes), grid)
        pairs = [Pair(key, "all", reference[key], text) for key, text, _ in outcomes]
        errors = np.zeros(len(grid), np.int64)
        for (_, _, settings), alignment in zip(outcomes, align(pairs, metric), strict=True):
            errors[settings] += alignment.counts.errors
        return errors

    return [int(errors) for errors in np.sum(list(ordered_map(errors_in, key_chunks(decodes))), axis=0)]

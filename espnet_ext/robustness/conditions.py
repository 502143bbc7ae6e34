"""The paper's six conditions, with the unseen kinds of noise held out of every model's training."""

from collections.abc import Collection, Sequence
from pathlib import Path

from espnet_ext.common.errors import UserError, some_of
from espnet_ext.common.files import file_digest
from espnet_ext.data.noise import Perturbation, clips_of, noise_kinds

SYNTHETIC = {
    "gaussian": Perturbation("gaussian", 25),
    "pink": Perturbation("pink", 22),
    "brown": Perturbation("brown", 16),
    "bit_crush": Perturbation("bit_crush", 10),
}
_REAL_SNR = 16


def split_kinds(folder: Path, unseen: Sequence[str], heard: Collection[str]) -> tuple[list[str], list[str]]:
    """The seen kinds and the unseen. `heard` are the digests of clips in any model's training.

    Unless they are named, the unseen kinds are those that no model heard, or every second one if none heard any.
    """
    kinds = noise_kinds(folder)
    clips_of(folder, unseen)
    trained_on = [kind for kind, clips in kinds.items() if any(file_digest(clip) in heard for clip in clips)]
    if leaked := [kind for kind in unseen if kind in trained_on]:
        raise UserError(f"a model was trained on {some_of(leaked)} from {folder}, so that noise is not unseen")
    if not unseen:
        unseen = [kind for kind in kinds if kind not in trained_on] if trained_on else list(kinds)[::2]
    return [kind for kind in kinds if kind not in unseen], list(dict.fromkeys(unseen))


def conditions(folder: Path | None, seen: Sequence[str], unseen: Sequence[str]) -> dict[str, Perturbation]:
    real = {"real": seen, "unseen": unseen}
    return SYNTHETIC | {
        name: Perturbation("real", _REAL_SNR, clips_of(folder, kinds))
        for name, kinds in real.items()
        if folder and kinds
    }

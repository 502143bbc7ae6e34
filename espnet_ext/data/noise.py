"""Seeded perturbations of speech: coloured noise and recordings of noise at a true SNR, and bit crush."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import soundfile
from pydantic import model_validator

from espnet_ext.common.errors import UserError, unknown
from espnet_ext.common.files import digest_of, file_digest
from espnet_ext.common.options import Options
from espnet_ext.data.audio import SAMPLE_RATE, Wave, read_audio

Kind = Literal["gaussian", "pink", "brown", "bit_crush", "real"]
SLOPES = {"gaussian": 0.0, "pink": 1.0, "brown": 2.0}  # Power falls with this power of the frequency.
_LOWEST_HZ = 20  # Without it, nearly all of brown noise's power would be drift that no one hears.
_FRAME = SAMPLE_RATE // 50
_SILENT = 1e-4  # A frame 40 dB below a clip's loudest.
_LONGEST_CLIP_SECONDS = 3600
_SUFFIXES = {f".{name.lower()}" for name in soundfile.available_formats()} - {".raw", ".mat4", ".mat5"} | {".opus"}


def coloured(samples: int, slope: float, random: np.random.Generator) -> Wave:
    import scipy.fft  # Slow to import, and every config names this module.

    size = scipy.fft.next_fast_len(max(samples, SAMPLE_RATE), real=True)
    hertz = scipy.fft.rfftfreq(size, 1 / SAMPLE_RATE).astype(np.float32)
    gain = np.maximum(hertz, _LOWEST_HZ) ** (-slope / 2) * (hertz >= _LOWEST_HZ)
    noise: Wave = scipy.fft.irfft(scipy.fft.rfft(random.standard_normal(size, np.float32)) * gain, size)[:samples]
    return noise


def mixed(wave: Wave, noise: Wave, snr: float) -> Wave:
    """The ratio of the two mean powers over the whole utterance is `snr` dB. Nothing is clipped."""
    power, noise_power = (float(np.square(x, dtype=np.float64).mean()) for x in (wave, noise))
    return wave + noise * np.float32((power / noise_power / 10 ** (snr / 10)) ** 0.5) if noise_power else wave


def bit_crushed(wave: Wave, bits: int) -> Wave:
    steps = np.float32(2 ** (bits - 1))
    return np.asarray(np.round(wave * steps) / steps, np.float32)


@lru_cache(64)
def _sounding(clip: Path) -> Wave:
    """Without its silence, which would leave most of an utterance clean and the rest drowned."""
    wave = read_audio(clip, limit=_LONGEST_CLIP_SECONDS)
    frames = np.pad(wave, (0, -len(wave) % _FRAME), "wrap").reshape(-1, _FRAME)
    if not (power := frames.var(1)).any():
        raise UserError(f"the noise clip {clip} is silent: remove it")
    sounding = frames[power > _SILENT * power.max()].reshape(-1)
    return sounding - sounding.mean()


def noise_kinds(folder: Path) -> dict[str, list[Path]]:
    """Each subfolder's clips. A clip at the top is a kind of its own."""
    kinds: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).parts
        if file.suffix.lower() in _SUFFIXES and file.is_file() and not any(part.startswith(".") for part in parts):
            kinds.setdefault(parts[0], []).append(file)
    if not kinds:
        raise UserError(f"{folder} is not a folder with noise clips")
    return kinds


def clips_of(folder: Path, kinds: Sequence[str]) -> list[Path]:
    known = noise_kinds(folder)
    for kind in kinds:
        if kind not in known:
            raise unknown(f"kind of noise in {folder}:", kind, known)
    return [clip for kind in kinds for clip in known[kind]]


@dataclass(frozen=True)
class Perturbation:
    """`level` is the SNR in dB, or the bits that are left."""

    kind: Kind
    level: float
    clips: Sequence[Path] = ()

    def __call__(self, wave: Wave, random: np.random.Generator) -> Wave:
        if self.kind == "bit_crush":
            return bit_crushed(wave, round(self.level))
        if self.kind != "real":
            return mixed(wave, coloured(len(wave), SLOPES[self.kind], random), self.level)
        clip = _sounding(self.clips[int(random.integers(len(self.clips)))])
        return mixed(wave, clip.take(random.integers(len(clip)) + np.arange(len(wave)), mode="wrap"), self.level)


Range = tuple[float, float]


class NoiseOptions(Options):
    """The range from which each kind's level is drawn, by default StableToken's."""

    gaussian: Range = (16, 30)
    pink: Range = (16, 24)
    brown: Range = (12, 24)
    bit_crush: Range = (8, 14)
    real: Range = (12, 24)
    kinds: list[Kind] = list(get_args(Kind))
    folder: str | None = None
    unseen: list[str] = []

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.ranges:
            raise ValueError("kinds must name a synthetic noise, or 'real' with a folder")
        if min(self.bit_crush) < 2:
            raise ValueError("bit_crush must leave at least 2 bits")
        if self.unseen and not self.folder:
            raise ValueError("'unseen' names kinds of noise in a 'folder', and there is none")
        return self

    @property
    def ranges(self) -> dict[Kind, Range]:
        return {kind: getattr(self, kind) for kind in self.kinds if kind != "real" or self.folder}

    def clips(self) -> list[Path]:
        """Those that may be trained on."""
        if not self.folder or "real" not in self.kinds:
            return []
        held_out = clips_of(Path(self.folder), self.unseen)
        if not (clips := [c for own in noise_kinds(Path(self.folder)).values() for c in own if c not in held_out]):
            raise UserError(f"every kind of noise in {self.folder} is unseen: leave some to train on")
        return clips

    def heard(self) -> list[str]:
        return [file_digest(clip) for clip in self.clips()]

    def identity(self) -> dict[str, Any]:
        """These options with the clips' content in place of their location."""
        return self.plain() | {"folder": digest_of(self.heard()), "unseen": None}


class RandomNoise:
    """One of the kinds, at a level within its range."""

    def __init__(self, options: NoiseOptions) -> None:
        self.ranges, self.clips = list(options.ranges.items()), options.clips()

    def __call__(self, wave: Wave, random: np.random.Generator) -> Wave:
        kind, levels = self.ranges[random.integers(len(self.ranges))]
        return Perturbation(kind, random.uniform(min(levels), max(levels)), self.clips)(wave, random)

"""Synthetic sounds without words, from which a recogniser learns to write nothing."""

import numpy as np
import scipy.fft
import scipy.signal
from numpy.random import Generator
from numpy.typing import NDArray

from espnet_ext.data.audio import SAMPLE_RATE, Wave
from espnet_ext.data.noise import coloured, mixed

Signal = NDArray[np.floating]
_SECONDS = 1, 6


def _log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _wander(samples: int, knots: int, random: Generator) -> Signal:
    return np.interp(np.linspace(0, knots, samples), np.arange(knots + 1), random.standard_normal(knots + 1))


def _hiss(samples: int, random: Generator) -> Signal:
    return coloured(samples, random.uniform(-0.5, 2.5), random)


def _tone(samples: int, random: Generator) -> Signal:
    """From a pure beep to a cry or an engine: a pitch that may glide, with up to 20 harmonics."""
    glide = random.choice([0, 0.05, 0.2, 0.4]) * _wander(samples, int(random.integers(1, 30)), random)
    pitch = _log_uniform(random, 50, 3000) * np.exp(glide)
    phase, decay = 2 * np.pi * pitch.cumsum() / SAMPLE_RATE, random.uniform(0, 1.5)
    harmonics = np.arange(1, random.choice([1, 5, 20, 20]) + 1)[:, None]
    return (
        np.sin((phase * harmonics).astype(np.float32)) * (harmonics * pitch < SAMPLE_RATE / 2) / harmonics**decay
    ).sum(0)


def _envelope(samples: int, random: Generator) -> Signal:
    """Steady, swelling, switched on and off, or struck and dying away."""
    swell = _wander(samples, max(1, round(samples / SAMPLE_RATE * _log_uniform(random, 0.5, 12))), random)
    strikes = random.random(samples) < _log_uniform(random, 0.5, 20) / SAMPLE_RATE
    strikes[random.integers(samples)] = True
    since = np.arange(samples) - np.maximum.accumulate(np.where(strikes, np.arange(samples), -samples))
    dying = np.exp(-since / SAMPLE_RATE / _log_uniform(random, 0.002, 0.3))
    return [np.ones(samples), np.exp(swell), np.clip(4 * (swell - np.median(swell)), 0, 1), dying][random.integers(4)]


def _sound(samples: int, random: Generator) -> Wave:
    source = (_hiss if random.random() < 0.4 else _tone)(samples, random)
    spectrum = scipy.fft.rfft(source * _envelope(samples, random))
    resonances = np.exp(random.uniform(0, 2) * _wander(len(spectrum), int(random.integers(2, 20)), random))
    return np.asarray(scipy.fft.irfft(spectrum * resonances, samples), np.float32)


def _calls(samples: int, random: Generator) -> Wave:
    """Barks, cries and crows, which an encoder takes for vowels: a rough voice through formants, in a room."""
    wave, start = np.zeros(samples, np.float32), int(random.integers(samples // 3))
    pitch, seconds, roughness = (_log_uniform(random, *ends) for ends in ((120, 900), (0.1, 1.2), (0.05, 3)))
    formants = [_log_uniform(random, *ends) for ends in ((400, 1100), (900, 2400), (2200, 4000))]
    while start < samples:
        size = round(SAMPLE_RATE * seconds * random.uniform(0.6, 1.4))
        arch = np.sin(np.pi * np.linspace(0, 1, size) ** random.uniform(0.3, 1))
        contour = pitch * np.exp(random.uniform(0, 0.6) * arch + 0.05 * _wander(size, 6, random))
        voice = np.diff(np.floor(contour.cumsum() / SAMPLE_RATE), prepend=0) + 0.1 * roughness * random.standard_normal(
            size
        )
        call = sum(
            scipy.signal.lfilter(*scipy.signal.iirpeak(hertz * random.uniform(0.9, 1.1), 6, SAMPLE_RATE), voice)
            * random.random()
            for hertz in formants
        )
        wave[start : start + size] = (call * np.abs(arch) ** random.uniform(0.3, 2))[: samples - start]
        start += size + round(SAMPLE_RATE * _log_uniform(random, 0.05, 1.5))
    decay = np.exp(-np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE / _log_uniform(random, 0.005, 0.15))
    echo = scipy.signal.fftconvolve(wave, random.standard_normal(len(decay)) * decay)[:samples]
    return mixed(wave, echo.astype(np.float32), random.uniform(-5, 20))


def non_speech(random: Generator) -> Wave:
    samples = SAMPLE_RATE // 10 * int(random.integers(10 * _SECONDS[0], 10 * _SECONDS[1]))
    main = (_calls if random.random() < 0.6 else _sound)(samples, random)
    wave = mixed(main, _sound(samples, random), random.uniform(10, 60))
    if random.random() < 0.7:
        wave = mixed(wave, coloured(samples, random.uniform(0, 2), random), random.uniform(10, 60))
    return wave * np.float32(_log_uniform(random, 0.003, 0.9) / max(np.abs(wave).max(), 1e-9))

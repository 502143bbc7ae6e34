"""Audio from files, pipes and arks, as 16 kHz mono. It is decoded whole, or refused."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from espnet_ext.data.decoding import BLOCK_SECONDS, Samples, decode_blocks, open_seekable
from espnet_ext.data.recordings import RECORDING_CACHE
from espnet_ext.data.sources import AudioError as AudioError
from espnet_ext.data.sources import files_behind as files_behind
from espnet_ext.data.sources import get_file_state, open_source

SAMPLE_RATE = 16000
Wave = NDArray[np.float32]
Blocks = Iterator[tuple[int, Samples]]  # Each block's sample rate and samples.

# Corpora round their times, so a segment may end this far past its recording, as in Kaldi's extract-segments.
OVERSHOOT_SECONDS = 0.5
# Fractions of the loudest channel's power.
_SILENT_CHANNEL_POWER = 1e-6
_MIN_CANCELLING_POWER = 0.01


class SegmentOutOfRangeError(AudioError):
    """The recording is readable, but lacks the segment's times or channel."""


def to_mono(samples: NDArray[np.generic]) -> Wave:
    """Samples by channels to one channel in [-1, 1]: the sum of all channels over the number that are not silent."""
    if samples.dtype.kind in "iu":
        limits = np.iinfo(samples.dtype)  # type: ignore[type-var]
        half_range = (limits.max - limits.min + 1) / 2
        samples = (samples.astype(np.float64) - limits.min) / half_range - 1
    wave = samples.astype(np.float32, copy=False)
    if not np.isfinite(wave).all():
        raise AudioError("the audio has samples that are not finite")
    if wave.ndim == 1 or wave.shape[1] == 1 or len(wave) == 0:
        return np.ascontiguousarray(wave.reshape(-1))
    power = np.square(wave).mean(0)
    # A loud channel with inverted polarity would cancel the speech.
    is_inverted = (wave[:, power.argmax()] @ wave < 0) & (power >= _MIN_CANCELLING_POWER * power.max())
    channel_count = np.count_nonzero(power >= _SILENT_CHANNEL_POWER * power.max())
    mono: Wave = (wave * np.where(is_inverted, -1, 1).astype(np.float32)).sum(1) / np.float32(channel_count)
    return mono


def conform(samples: NDArray[np.generic], rate: int) -> Wave:
    wave = to_mono(samples)
    return wave if rate == SAMPLE_RATE else soxr.resample(wave, rate, SAMPLE_RATE)


def _get_sample_range(sample_count: int, rate: int, start: float, end: float | None) -> range:
    """The first sample of each block of a segment. `stop` is the segment's end."""
    seconds = sample_count / rate
    if start >= seconds or (end or 0) > seconds + OVERSHOOT_SECONDS:
        raise SegmentOutOfRangeError(
            f"the segment from {start:g} to {end or seconds:g} s is past the end at {seconds:.2f} s"
        )
    stop = sample_count if end is None else min(sample_count, round(end * rate))
    return range(round(start * rate), stop, BLOCK_SECONDS * rate)


def _read_seekable(sound: soundfile.SoundFile, start: float, end: float | None) -> Blocks:
    with sound:
        offsets = _get_sample_range(sound.frames, sound.samplerate, start, end)
        if offsets.start:
            sound.seek(offsets.start)
        for offset in offsets:
            expected_count = min(offsets.step, offsets.stop - offset)
            if len(block := sound.read(expected_count, "float32", always_2d=True)) < expected_count:
                raise AudioError(f"it is truncated at {(offset + len(block)) / sound.samplerate:.2f} s")
            yield sound.samplerate, block


def _resample_blocks(blocks: Iterable[tuple[int, Samples]]) -> Blocks:
    resampler = None
    for rate, block in blocks:
        if rate != SAMPLE_RATE:
            resampler = resampler or soxr.ResampleStream(rate, SAMPLE_RATE, block.shape[1])
        yield SAMPLE_RATE, resampler.resample_chunk(block) if resampler else block
    if resampler:
        yield SAMPLE_RATE, resampler.resample_chunk(block[:0], last=True)


def _decode_recording(source: str | Path, resample_compressed: bool = False) -> Blocks:
    with open_source(source) as file:
        if (sound := open_seekable(file)) is not None:
            yield from _read_seekable(sound, 0.0, None)
        else:
            yield from _resample_blocks(decode_blocks(file)) if resample_compressed else decode_blocks(file)


def _decode_segment(source: str | Path, start: float, end: float | None) -> Blocks:
    if get_file_state(source):
        with open_source(source) as file:
            if (sound := open_seekable(file)) is not None:
                yield from _read_seekable(sound, start, end)
                return
    # Cached at 16 kHz, a third of the size of decoded Opus. WAV from a pipe keeps its rate, to equal WAV from a file.
    rate, samples = RECORDING_CACHE.get_recording(source, lambda: _decode_recording(source, resample_compressed=True))
    offsets = _get_sample_range(len(samples), rate, start, end)
    for offset in offsets:
        yield rate, np.array(samples[offset : min(offset + offsets.step, offsets.stop)])


def _select_channel(samples: Samples, channel: int | None) -> Samples:
    if channel is None:
        return samples
    if channel >= samples.shape[1]:
        raise SegmentOutOfRangeError(
            f"the segment names channel {channel}, but the recording has {samples.shape[1]}, numbered from 0"
        )
    return samples[:, channel : channel + 1]


def read_blocks(
    source: str | Path, start: float = 0.0, end: float | None = None, channel: int | None = None
) -> Iterator[Wave]:
    """The audio in order, in bounded memory. An error may follow some blocks. `channel=None` mixes all channels."""
    blocks = _decode_segment(source, start, end) if start or end is not None else _decode_recording(source)
    mono_blocks = ((rate, to_mono(_select_channel(block, channel))[:, None]) for rate, block in blocks)
    try:
        sample_count = 0
        for _, block in _resample_blocks(mono_blocks):
            sample_count += len(block)
            yield block[:, 0]
        if not sample_count:
            raise AudioError("it is empty")
    except SegmentOutOfRangeError:
        raise
    except (AudioError, RuntimeError, OSError, ValueError, EOFError) as error:
        raise AudioError(f"can't read the audio '{source}': {getattr(error, 'error_string', error)}") from error


def read_audio(
    source: str | Path, start: float = 0.0, end: float | None = None, limit: float = np.inf, channel: int | None = None
) -> Wave:
    """The whole audio, refused as soon as it passes `limit` seconds."""
    blocks, sample_count = [], 0
    for block in read_blocks(source, start, end, channel):
        blocks.append(block)
        sample_count += len(block)
        if sample_count > limit * SAMPLE_RATE:
            raise AudioError(f"'{source}' is over the limit of {limit:g} s an utterance: cut it with a 'segments' file")
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

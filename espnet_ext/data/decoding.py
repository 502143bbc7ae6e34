"""Encoded audio to samples: libsndfile for WAV and FLAC of known length, and FFmpeg for everything else.

libsndfile seeks exactly and decodes a block in one call without the GIL. PyAV returns to Python for every frame.
"""

import io
import re
from collections.abc import Iterator
from itertools import chain, groupby
from types import SimpleNamespace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from espnet_ext.data.sources import AudioError

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]  # Shape: (samples, channels).
BLOCK_SECONDS = 30
# A writer that can't seek puts a size of at least this, or 0, in the header.
_MIN_PLACEHOLDER_BYTES = 0x7E000000
_UNKNOWN_FRAME_COUNT = (1 << 63) - 1
_MAX_PADDING_BYTES = 1024
_LENGTH_TOLERANCE_SECONDS = 0.1
_FORMATS_WITH_GAPS = ("mov", "matroska", "asf")  # Timestamps may skip ahead, as in a recording of a call.
_FORMATS_WITH_LENGTH = (*_FORMATS_WITH_GAPS, "ogg", "flac", "wv")
_MAX_OGG_PAGE_BYTES = 27 + 255 + 255 * 255
_TAG_PREFIXES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN", b"LIST", b"id3 ")


def _has_audio_past_header_size(file: BinaryIO, header: bytes) -> bool:
    """True for a WAV whose writer stopped before it updated the sizes."""
    if not header.startswith(b"RIFF"):
        return False
    file.seek(8 + int.from_bytes(header[4:8], "little"))
    trailer = file.read(4 * _MAX_PADDING_BYTES)
    return len(trailer) > _MAX_PADDING_BYTES and any(trailer) and not trailer.lstrip(b"\0").startswith(_TAG_PREFIXES)


def open_seekable(file: BinaryIO) -> soundfile.SoundFile | None:
    """Opens WAV, Wave64 or FLAC whose header has its length. Returns None for anything else."""
    header = file.read(8)
    if not header.startswith((b"RIFF", b"riff", b"fLaC")) or _has_audio_past_header_size(file, header):
        return None
    file.seek(0)
    try:
        sound = soundfile.SoundFile(file if isinstance(file, io.BytesIO) else file.fileno(), closefd=False)
    except soundfile.LibsndfileError:  # RIFF also holds codecs that only FFmpeg has.
        return None
    if sound.frames in (0, _UNKNOWN_FRAME_COUNT) or sound.subtype.startswith("MPEG") or not sound.seekable():
        sound.close()
        return None
    # libsndfile reads a truncated WAV without an error, and only logs the two sizes.
    sizes = re.search(r"^(?:data|riff) : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
    if sizes and int(sizes[2]) + _MAX_PADDING_BYTES < int(sizes[1]) < _MIN_PLACEHOLDER_BYTES:
        sound.close()
        raise AudioError(f"it is truncated: its header states {sizes[1]} bytes, but it has {sizes[2]}")
    return sound


def _open_container(file: BinaryIO) -> "av.container.InputContainer":
    """FFmpeg gets no file name and no protocols, so it guesses nothing from a suffix and follows no playlist."""
    import av

    file.seek(0)
    options = {"protocol_whitelist": "none"}
    if _has_audio_past_header_size(file, file.read(8)):
        options["ignore_length"] = "1"
    file.seek(0)
    return av.open(SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell), "r", container_options=options)


def _get_stated_length(container: "av.container.InputContainer") -> tuple[float, float]:
    """The seconds that FFmpeg reports before decoding, and the bytes that they take at the stream's bit rate."""
    stream = container.streams.audio[0]
    if container.format.name == "caf" and stream.codec_context.name.startswith("pcm"):
        seconds = stream.frames / stream.rate  # Its `duration` is from the file's size.
    elif stream.duration and stream.time_base:
        seconds = float(stream.duration * stream.time_base)
    else:
        seconds = (container.duration or 0) / 1e6
    return seconds, seconds * (stream.codec_context.bit_rate or 0) / 8


def _ends_inside_ogg_page(file: BinaryIO) -> bool:
    """Ogg has no total length, but each page states its own."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_OGG_PAGE_BYTES))
    _, capture_pattern, rest = file.read().rpartition(b"OggS\0")
    if len(page := capture_pattern + rest) < 27:
        return True
    page_size, is_end_of_stream = 27 + page[26] + sum(page[27 : 27 + page[26]]), page[5] & 4
    return len(page) < page_size or (len(page) > page_size and not is_end_of_stream)


def _decode_frames(file: BinaryIO) -> Iterator["av.AudioFrame"]:
    """Yields every frame, and then raises if there were fewer than the container states."""
    import av

    with _open_container(file) as container:
        if len(streams := container.streams.audio) != 1:
            hint = ": choose one with a command such as 'ffmpeg -i FILE -map 0:a:0 -f wav - |'" if streams else ""
            raise AudioError(f"it has {len(streams)} audio streams{hint}")
        (stream,), format_name = streams, container.format.name.partition(",")[0]
        if stream.codec_context is None:
            raise AudioError("FFmpeg has no decoder for its codec")
        stated_seconds, stated_bytes = _get_stated_length(container)
        decoded_seconds, packet_bytes, last_packets = 0.0, 0, {}
        # Where only the container has a duration, that of its longest stream, the other streams count too.
        for packet in container.demux(stream) if stream.duration else container.demux():
            if packet.pts is not None:
                last_packets[packet.stream] = packet
            if packet.stream is not stream:
                continue
            packet_bytes += packet.size
            try:
                frames = stream.decode(packet)
            except av.InvalidDataError:
                if not any(bytes(packet)) or bytes(packet).startswith(_TAG_PREFIXES):  # Padding or a tag in an MP3.
                    continue
                raise AudioError(f"it is truncated or corrupt at {decoded_seconds:.2f} s") from None
            for frame in frames:
                decoded_seconds += frame.samples / frame.sample_rate
                yield frame
        end_times = [float(((p.pts or 0) + (p.duration or 0)) * p.time_base) for p in last_packets.values()]
    if format_name == "ogg" and _ends_inside_ogg_page(file):
        raise AudioError(f"it is truncated: it ends inside an Ogg page, at {decoded_seconds:.2f} s")
    # Without a length in the header, FFmpeg reports an estimate: the seconds that the file's bytes would last.
    is_stated = format_name in _FORMATS_WITH_LENGTH or (
        packet_bytes + _MAX_PADDING_BYTES < stated_bytes < _MIN_PLACEHOLDER_BYTES
    )
    reached_seconds = max([decoded_seconds, *(end_times if format_name in _FORMATS_WITH_GAPS else [])])
    if is_stated and reached_seconds < stated_seconds - _LENGTH_TOLERANCE_SECONDS:
        raise AudioError(f"it is truncated: it states {stated_seconds:.2f} s, but has {decoded_seconds:.2f} s")


def _join_frames(frames: Iterator["av.AudioFrame"]) -> Iterator["av.AudioFrame"]:
    """Joins frames of one format into frames of `BLOCK_SECONDS`, so that conversion is not paid per frame."""
    import av

    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        fifo.write(frame)
        if fifo.samples >= BLOCK_SECONDS * frame.sample_rate and (block := fifo.read()):
            yield block
    if fifo.samples and (block := fifo.read()):
        yield block


def decode_blocks(file: BinaryIO) -> Iterator[tuple[int, Samples]]:
    """The sample rate and samples of each block, from start to end. All have the first frame's rate and channels."""
    import av

    try:
        rate, layout = 0, None
        for _, frames in groupby(_decode_frames(file), lambda f: (f.format.name, f.layout.name, f.sample_rate)):
            converter = None
            for block in chain(_join_frames(frames), [None]):
                if block and not converter:
                    rate, layout = rate or block.sample_rate, layout or block.layout
                    converter = av.AudioResampler("flt", layout, rate)
                for output in converter.resample(block) if converter else ():
                    yield rate, output.to_ndarray().astype(np.float32, copy=False).reshape(output.samples, -1)
    except av.FFmpegError as error:
        raise AudioError(f"it is not audio in a known format, or it is damaged ({error.strerror})") from error

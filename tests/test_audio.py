"""Audio is decoded whole or refused, and stage 2 notices changed and shared recordings."""

import io
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
import soxr
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tone_recipe import ToneRecipe

from espnet_ext.common.errors import UserError
from espnet_ext.data import audio
from espnet_ext.data.audio import AudioError, files_behind, read_audio
from espnet_ext.data.directory import DataDirectory
from espnet_ext.data.overlap import Span, find_overlaps
from espnet_ext.data.table import read_table, write_table
from espnet_ext.data.validation import validate_directory

TIME = np.arange(6 * 16000) / 16000
CHIRP = (0.3 * np.sin(2 * np.pi * (200 + 100 * TIME) * TIME)).astype(np.float32)
NOISE = np.random.default_rng(0).normal(0, 0.1, len(TIME)).astype(np.float32)
ENCODINGS = {
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
    "opus": ("ogg", "libopus"),
    "aiff": ("aiff", "pcm_s16be"),
    "caf": ("caf", "pcm_s16be"),
    "w64": ("w64", "pcm_s16le"),
}


def encode_audio(path, waveform, format_name, codec, stream_count=1, **options):
    with av.open(path, "w", format_name, container_options=options) as container:
        for stream in [container.add_stream(codec, 16000, layout="mono") for _ in range(stream_count)]:
            frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])


def write_encoded(directory, suffix):
    path = directory / f"recording.{suffix}"
    if suffix in ENCODINGS:
        encode_audio(str(path), CHIRP, *ENCODINGS[suffix], **({"movflags": "faststart"} if suffix == "m4a" else {}))
    else:
        soundfile.write(path, CHIRP, 16000, format={"sph": "NIST"}.get(suffix))
    return path


@pytest.mark.parametrize("suffix", [*ENCODINGS, "wav", "flac", "mp3", "ogg", "sph", "au"])
def test_each_format_is_decoded_whole_and_its_truncation_is_refused(tmp_path, suffix):
    path = write_encoded(tmp_path, suffix)
    waveform = read_audio(path)
    assert len(CHIRP) <= len(waveform) < len(CHIRP) + 1024
    assert np.std(waveform[: len(CHIRP)] - CHIRP) < 0.08
    assert np.array_equal(read_audio(path, 1.0, 2.5), waveform[16000:40000])
    assert np.array_equal(read_audio(f"cat {shlex.quote(str(path))} |"), waveform)
    content = path.read_bytes()
    for fraction in (0.5, 0.67, 0.9):
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(AudioError, match="can't read"):
            read_audio(path)
        with pytest.raises(AudioError):
            read_audio(path, 5.5, 6.0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_length_of_a_variable_bit_rate_mp3_is_not_estimated(tmp_path, order):
    buffer = io.BytesIO()
    soundfile.write(buffer, np.concatenate([NOISE, np.zeros(len(NOISE))][::order]), 16000, format="MP3")
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        frames_without_header = b"".join(map(bytes, container.demux()))
    (tmp_path / "a.mp3").write_bytes(frames_without_header)
    assert len(read_audio(tmp_path / "a.mp3")) / 16000 == pytest.approx(12, abs=0.15)


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "wav"])
def test_concatenated_files_are_decoded_whole(tmp_path, suffix):
    path = write_encoded(tmp_path, suffix)
    path.write_bytes(2 * path.read_bytes())
    assert len(read_audio(path)) / 16000 == pytest.approx(12, abs=0.2)


@pytest.mark.parametrize("data_size", [0, 8000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_header_without_the_final_size_gives_all_samples(tmp_path, data_size):
    path = write_encoded(tmp_path, "wav")
    expected, content = read_audio(path), bytearray(path.read_bytes())
    content[4:8] = min(data_size + 36, 0xFFFFFFFF).to_bytes(4, "little")
    content[40:44] = data_size.to_bytes(4, "little")
    path.write_bytes(content)
    assert np.array_equal(read_audio(path), expected)


def test_a_flac_header_without_a_length_gives_all_samples(tmp_path):
    path = write_encoded(tmp_path, "flac")
    expected, content = read_audio(path), bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # STREAMINFO's sample count.
    path.write_bytes(content)
    assert np.array_equal(read_audio(path), expected)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 16000), ("a.flac", 16000), ("a.flac", 44100)])
def test_wav_and_flac_equal_libsndfile_and_soxr(tmp_path, name, rate):
    soundfile.write(tmp_path / name, NOISE, rate)
    samples = soundfile.read(tmp_path / name, dtype="float32")[0]
    assert np.array_equal(
        read_audio(tmp_path / name), samples if rate == 16000 else soxr.resample(samples, rate, 16000)
    )


@pytest.mark.parametrize("name", ["a.raw", "a.ul", "a.m3u8"])
def test_headerless_audio_and_playlists_are_refused(tmp_path, name):
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{write_encoded(tmp_path, 'mp3')}\n#EXT-X-ENDLIST\n"
    (tmp_path / name).write_bytes(playlist.encode() if "m3u8" in name else (CHIRP * 32768).astype("<i2").tobytes())
    with pytest.raises(AudioError, match=f"can't read the audio .*{name}"):
        read_audio(tmp_path / name)


def test_a_second_audio_stream_is_not_dropped(tmp_path):
    encode_audio(str(tmp_path / "a.mka"), CHIRP[:8000], "matroska", "flac", stream_count=2)
    with pytest.raises(AudioError, match="2 audio streams"):
        read_audio(tmp_path / "a.mka")


def test_a_quiet_channel_is_mixed_in(tmp_path):
    channels = np.stack([CHIRP * (TIME < 5.5), 0.1 * CHIRP * (TIME >= 5.5)], 1)
    soundfile.write(tmp_path / "call.wav", channels, 16000, "FLOAT")
    assert np.array_equal(read_audio(tmp_path / "call.wav"), channels.mean(1))


def test_segments_follow_kaldi_in_channels_and_overshoot(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.stack([CHIRP, NOISE], 1), 16000, "FLOAT")
    write_table(tmp_path / "wav.scp", {"file": tmp_path / "call.wav", "pipe": f"cat '{tmp_path}/call.wav' |"})
    segments = {"a": "file 1 2 0", "b": "pipe 1 2 1", "c": "file 5 6.5 1", "d": "pipe 0 -1 1"}
    write_table(tmp_path / "segments", segments)
    expected = [CHIRP[16000:32000], NOISE[16000:32000], NOISE[80000:], NOISE]
    for utterance, waveform in zip(DataDirectory(tmp_path).audio.utterances, expected, strict=True):
        assert np.array_equal(utterance.load(), waveform)
    segments |= {"e": "file 1 2 2", "f": "pipe 5 6.6", "g": "file 1 2 B"}
    write_table(tmp_path / "segments", segments)
    write_table(tmp_path / "text", dict.fromkeys(segments, "word"))
    with pytest.raises(UserError, match=r"(?s)3 problems.*:5: .*channel 2.*:6: .*past the end.*:7: .*channels from 0"):
        validate_directory(DataDirectory(tmp_path))


def test_a_pipeline_may_stop_reading_early_but_not_fail(tmp_path):
    path = write_encoded(tmp_path, "wav")
    head = f"head -c {path.stat().st_size} |"
    assert np.array_equal(read_audio(f"cat '{path}' /dev/zero | {head}"), read_audio(path))
    ignores_sigpipe = f"(trap '' PIPE; LC_ALL=C cat '{path}' /dev/zero)"
    assert np.array_equal(read_audio(f"{ignores_sigpipe} | {head}"), read_audio(path))
    with pytest.raises(AudioError, match="a command in the pipeline failed"):
        read_audio(f"cat '{path}' missing | cat |")
    with pytest.raises(AudioError, match="exited with 3"):
        read_audio(f"{ignores_sigpipe} | ({head[:-1]}; exit 3) |")


def test_interleaved_segments_from_many_threads_decode_each_recording_once(tmp_path, monkeypatch):
    paths = [write_encoded(tmp_path, suffix) for suffix in ("mp3", "ogg", "wav")]
    sources = [*paths[:2], f"echo >> '{tmp_path}'/runs$$; cat '{paths[2]}' |"]
    expected, decoded_files, decode_blocks = [read_audio(path) for path in paths], [], audio.decode_blocks
    monkeypatch.setattr(audio, "decode_blocks", lambda file: decoded_files.append(file) or decode_blocks(file))
    requests = [(index, start) for start in (4, 0, 2, 5, 1) for index in range(3)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda request: read_audio(sources[request[0]], request[1], request[1] + 1), requests)
        for (index, start), waveform in zip(requests, results, strict=True):
            assert np.array_equal(waveform, expected[index][start * 16000 :][:16000])
    assert (len(decoded_files), len(list(tmp_path.glob("runs*")))) == (2, 1)


@pytest.mark.parametrize(
    "command",
    [
        "cd 'my dir' && sox a.wav -t wav - |",
        "(cd my\\ dir; cat <a.wav)|",
        "dd if='my dir/a.wav' |",
        "cat my*/*.wav |",
        "bash -c \"cat 'my dir/a.wav'\" |",
        'cat "$CORPUS/a.wav" |',
    ],
)
def test_the_files_that_a_command_reads_are_found(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CORPUS", "my dir")
    (tmp_path / "my dir").mkdir()
    (tmp_path / "my dir/a.wav").touch()
    assert "my dir/a.wav" in files_behind(command)


def create_recipe(directory, recordings, segments=None):
    """`recordings` and `segments` have one entry per set, whose only utterance is named after it."""
    for name, source in recordings.items():
        write_table(directory / "data" / name / "wav.scp", {name: source})
        write_table(directory / "data" / name / "text", {name: "word"})
        if segments:
            write_table(directory / "data" / name / "segments", {name: f"{name} {segments[name]}"})
    config = {"tokenizers": {"a": {"tokenizer": "precomputed"}}, "systems": {"a": {"of": ["a"]}}}
    for index, name in enumerate(recordings):
        write_table(directory / "data" / name / "units.a", {name: "0 " * (index + 1)})
    (directory / "conf").mkdir(exist_ok=True)
    (directory / "conf/default.yaml").write_text(yaml.safe_dump(config))
    return ToneRecipe(directory)


def test_stage_2_rereads_changed_audio_behind_commands(tmp_path):
    (tmp_path / "audio").mkdir()
    (tmp_path / "read.py").write_text("import sys; sys.stdout.buffer.write(open('audio/test.wav', 'rb').read())")
    recordings = {name: f"cd audio && cat {name}.wav |" for name in ("train", "dev")}
    recipe = create_recipe(tmp_path, recordings | {"test": f"'{sys.executable}' -S read.py |"})
    for seconds in (1, 2):
        for index, name in enumerate(("train", "dev", "test")):
            soundfile.write(tmp_path / f"audio/{name}.wav", NOISE[index:][: seconds * 16000], 16000)
        recipe.run(stop_stage=2)
        for name in ("train", "dev", "test"):
            assert read_table(tmp_path / f"dump/sets/{name}/utt2dur") == {name: f"{seconds}.0"}
    assert recipe.run(stop_stage=2) == {"dump/audio/test"}
    assert recipe.run(stage=3, stop_stage=3) == {"dump/tokenizers/a"}


@pytest.mark.parametrize("test_source", ["recording.wav", "./copy.wav", "recording.mp3"])
def test_stage_2_reports_overlapping_segments(tmp_path, test_source):
    (tmp_path / "copy.wav").write_bytes(write_encoded(tmp_path, "wav").read_bytes())
    write_encoded(tmp_path, "mp3")
    recordings = {"train": "recording.wav", "dev": "recording.wav", "test": test_source}
    with pytest.raises(UserError, match=r"^data/test/segments:1: 'test' overlaps the training utterance 'train'"):
        create_recipe(tmp_path, recordings, {"train": "0 2", "dev": "2 3", "test": "1.9 4"}).run(stop_stage=2)
    assert create_recipe(tmp_path, recordings, {"train": "0 2", "dev": "2 3", "test": "3 -1"}).run(stop_stage=2)


SPANS = st.lists(
    st.builds(
        lambda key, start, length, channel: Span("", [key], start, length and start + length, channel),
        st.sampled_from("ab"),
        st.integers(0, 12),
        st.none() | st.integers(1, 4),
        st.none() | st.integers(0, 1),
    )
)


@given(SPANS, SPANS)
def test_overlap_search_equals_the_pairwise_comparison(held_out, training):
    def is_overlap(a, b):
        shares_channel = None in (a.channel, b.channel) or a.channel == b.channel
        shares_time = max(a.start, b.start) < min(a.end or 99, b.end or 99)
        return a.recording_keys == b.recording_keys and shares_channel and shares_time

    pairs = list(find_overlaps(held_out, training))
    assert all(is_overlap(*pair) for pair in pairs)
    assert [span for span, _ in pairs] == [a for a in held_out if any(is_overlap(a, b) for b in training)]

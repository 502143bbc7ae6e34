"""Kaldi data directories and audio, as people really save them."""

import functools
import hashlib
import http.server
import io
import tarfile
import threading

import kaldiio
import numpy as np
import pytest
import soundfile
import soxr
from commands import cli

from espnet_ext.common.errors import UserError
from espnet_ext.data.audio import AudioError, read_audio
from espnet_ext.data.directory import DataDirectory, Entry, write_directory
from espnet_ext.data.download import fetch_archive
from espnet_ext.data.table import read_text

TONE = 0.3 * np.sin(np.arange(16000) / 5)


def directory(folder, **files):
    soundfile.write(folder / "a clip.wav", TONE, 16000)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text.replace("CLIP", str(folder / "a clip.wav")))
    return folder


@pytest.mark.parametrize(
    "saved",
    [
        "é1 café noir\nz\n",
        "\ufeffé1 café noir\r\nz\r\n",
        "z\t\n\n \ne\u03011\tcafe\u0301  noir",
        "é1 café\u00a0noir\rz\r",
    ],
)
def test_saving_habits_give_the_clean_result(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved.encode())
    assert read_text(tmp_path / "text") == {"é1": "café noir", "z": ""}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a é".encode("latin-1"), "not UTF-8"),
        ("a b".encode("utf-16-le"), "UTF-16"),
        (b"a " + b"x" * 2_000_000, "over the limit"),
    ],
    ids=["latin-1", "utf-16", "long"],
)
def test_unreadable_text_names_the_cause(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_text(tmp_path / "text")


def test_files_pipes_arks_and_segments_give_the_same_samples(tmp_path):
    directory(tmp_path)
    samples = soundfile.read(tmp_path / "a clip.wav", dtype="int16")[0]
    kaldiio.save_ark(str(tmp_path / "a b.ark"), {"ark": (16000, samples)}, scp=str(tmp_path / "index"))
    scp = f"file CLIP\nquoted \"CLIP\"\npipe cat 'CLIP' |\n{(tmp_path / 'index').read_text()}"
    whole = DataDirectory(directory(tmp_path, wav_scp=scp)).audio.utterances
    assert [np.array_equal(utterance.load(), samples / 32768) for utterance in whole] == [True] * 4
    parts = DataDirectory(
        directory(tmp_path, segments="1 file 0.25 0.5\n2 pipe .25 .5\n3 ark 0.25 0.50\n")
    ).audio.utterances
    assert [np.array_equal(utterance.load(), samples[4000:8000] / 32768) for utterance in parts] == [True] * 3


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains"),
    [
        ("a.wav", 8000, "PCM_U8", [1]),
        ("a.wav", 44100, "PCM_24", [0, 1]),
        ("a.flac", 96000, "PCM_16", [1, -1]),
        ("a.wav", 22050, "FLOAT", [0, 0, 1, 0, 0, 0]),
        ("a.mp3", 48000, None, [1, 1]),
        ("a.ogg", 44100, "VORBIS", [1, 0]),
    ],
)
def test_any_format_rate_and_channels(tmp_path, name, rate, subtype, gains):
    soundfile.write(tmp_path / name, soxr.resample(TONE, 16000, rate)[:, None] * gains, rate, subtype)
    wave = read_audio(tmp_path / name)
    # FFmpeg trims the end of a one-page Vorbis file to within a short block.
    assert len(wave) == pytest.approx(len(TONE), abs=48 if subtype == "VORBIS" else 0)
    assert np.std(wave[: len(TONE)] - TONE[: len(wave)]) < 0.02


def test_validate_lists_every_problem_with_file_and_line(tmp_path):
    (tmp_path / "junk.wav").write_text("junk")
    soundfile.write(tmp_path / "empty.wav", [], 16000)
    scp = f"r CLIP\nj {tmp_path}/junk.wav\ne {tmp_path}/empty.wav\np cat 'CLIP'; false |\nr CLIP\n"
    segments = "ok r 0 1\nlate r 0.5 2\njunk j 0 1\nempty e 0 1\npipe p 0 1\nback r 1 0\ncomma r 0,1 1\nlost x 0 1\n"
    text = "ok a\nlate a\njunk a\nempty a\npipe a\nback a\ncomma a\nok b\nextra a\n"
    lines = cli("validate", directory(tmp_path, wav_scp=scp, segments=segments, text=text)).refusal.splitlines()
    wanted = [
        ("segments:2", "past the end"),
        ("segments:6", "must end after it starts"),
        ("segments:7", "times like 1.25"),
        ("segments:8", "missing from text"),
        ("segments:8", "no audio for 'x'"),
        ("text:8", "duplicate id 'ok', first on line 1"),
        ("text:9", "missing from segments"),
        ("wav.scp:2", "junk.wav"),
        ("wav.scp:3", "it is empty"),
        ("wav.scp:4", "exited with 1"),
        ("wav.scp:5", "duplicate id 'r'"),
    ]
    assert [f"{place}: " in line and cause in line for (place, cause), line in zip(wanted, lines[1:], strict=True)] == [
        True
    ] * 11


def test_a_clean_directory_passes(tmp_path):
    assert cli("validate", directory(tmp_path, wav_scp="a CLIP", text="a", utt2spk="a s")).status == 0


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_truncated_audio_is_refused(tmp_path, speech, name):
    soundfile.write(tmp_path / name, speech, 16000)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:30000])
    with pytest.raises(AudioError, match="can't read"):
        read_audio(tmp_path / name)


def test_overlong_audio_and_pickled_arks_are_refused(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(601 * 8000), 8000)
    kaldiio.save_ark(str(tmp_path / "a.ark"), {"b": [1]}, write_function="pickle")
    refusal = cli(
        "validate", directory(tmp_path, wav_scp=f"a {tmp_path}/long.wav\nb {tmp_path}/a.ark:2", text="a\nb")
    ).refusal
    assert "over the limit of 600 s" in refusal
    assert "no audio at that offset" in refusal


def test_a_correction_by_hand_is_never_lost(tmp_path):
    entries = [Entry("a", "a.wav", "one", "s")]
    write_directory(tmp_path, entries)
    (tmp_path / "text").write_text("a won\n")
    write_directory(tmp_path, entries)
    assert (tmp_path / "text").read_text() == "a won\n"
    write_directory(tmp_path, [*entries, Entry("b", "b.wav", "two", "s")])
    assert (tmp_path / "text").read_text() == "a one\nb two\n"
    assert [file.read_text() for file in tmp_path.glob("text.edited-*")] == ["a won\n"]


class Flaky(http.server.BaseHTTPRequestHandler):
    """Breaks off halfway, unless it is asked to resume."""

    def do_GET(self):
        content, start = self.server.content, int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:] if start else content[: len(content) // 2])


@pytest.fixture
def serve(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def interrupted_download(member, md5=None):
            content = io.BytesIO()
            with tarfile.open(fileobj=content, mode="w:gz") as archive:
                archive.addfile(tarfile.TarInfo(member))
            server.content, url = content.getvalue(), f"http://127.0.0.1:{server.server_port}/a.tar.gz"
            fetch = functools.partial(
                fetch_archive, url, md5 or hashlib.md5(server.content).hexdigest(), tmp_path / "in"
            )
            with pytest.raises(UserError, match="run again to resume"):
                fetch()
            return fetch

        yield interrupted_download
        server.shutdown()


def test_a_broken_download_resumes(serve, tmp_path):
    serve("corpus/file")()
    assert (tmp_path / "in/corpus/file").is_file()


@pytest.mark.parametrize(
    ("member", "md5", "cause"), [("file", "0" * 32, "wrong checksum"), ("../file", None, "outside its folder")]
)
def test_a_bad_archive_unpacks_nothing(serve, tmp_path, member, md5, cause):
    fetch = serve(member, md5)
    with pytest.raises(UserError, match=cause):
        fetch()
    assert not list(tmp_path.rglob("file"))

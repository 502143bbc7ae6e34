"""Stage 1 of the Loquacious recipe, from a local copy and from a mock of the Hub's API."""

import hashlib
import io
import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from commands import ROOT, shell
from kaldi_rules import assert_kaldi_order

from espnet_ext.data.directory import DataDirectory
from espnet_ext.data.table import read_text

SCRIPT = ROOT / "egs2/loquacious/asr2/local/prepare.py"


def write_shard(corpus, index, text):
    audio = io.BytesIO()
    soundfile.write(audio, np.sin(np.arange(1600)) / 2, 16000, format="WAV")
    rows = [
        {"ID": f"{index}-{number}", "wav": {"bytes": audio.getvalue()}, "spk_id": speaker, "text": text}
        for number, speaker in enumerate(["a", "a+b", "a-b", None])
    ]
    path = corpus / "dev" / f"dev-0000{index}-of-00002.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def get_archive_states(datadir):
    return {path.name: path.stat().st_mtime_ns for path in datadir.glob("audio/dev/*.ark")}


def test_a_shard_is_unpacked_again_only_when_its_content_changes(tmp_path):
    def prepare_data():
        with mock.patch("sys.argv", ["", str(tmp_path / "corpus"), str(tmp_path / "data"), "--sets", "dev"]):
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return get_archive_states(tmp_path / "data")

    shards = [write_shard(tmp_path / "corpus", index, "ONE") for index in range(2)]
    first_states = prepare_data()
    assert_kaldi_order(tmp_path / "data/dev")
    shards[0].chmod(0o600)
    shards[1].touch()
    assert prepare_data() == first_states
    write_shard(tmp_path / "corpus", 1, "TWO")
    states = prepare_data()
    assert (len(states), len(states.items() & first_states.items())) == (2, 1)
    assert sorted(read_text(tmp_path / "data/dev/text").values()) == ["ONE"] * 4 + ["TWO"] * 4


@pytest.fixture
def hub(tmp_path):
    """A server of two shards, and the paths that were requested from it."""
    shards = {f"dev/{path.name}": path.read_bytes() for path in (write_shard(tmp_path, i, "ONE") for i in range(2))}
    listing = [
        {"type": "file", "path": name, "size": len(content), "oid": "0" * 40}
        | {"lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}}
        for name, content in shards.items()
    ]
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(path := urlsplit(self.path).path)
            body = json.dumps(listing if "/tree/" in path else {"id": "speechbrain/LoquaciousSet"}).encode()
            if "/resolve/" in path:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                body = shards["/".join(path.split("/")[-2:])][first : last + 1]
            self.send_response(206 if "/resolve/" in path else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def test_the_hub_is_read_at_a_pinned_revision_and_only_once(hub, tmp_path):
    endpoint, requested_paths = hub

    def prepare_data(is_offline):
        variables = {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": int(is_offline), "HF_HOME": tmp_path / "home"}
        return shell(sys.executable, SCRIPT, "", tmp_path / "data", "--sets", "dev", no_proxy="127.0.0.1", **variables)

    failure = prepare_data(is_offline=True)
    assert failure.status != 0
    assert "check the network" in failure.err
    assert "shards" not in failure.err.splitlines()[-1]
    result = prepare_data(is_offline=False)
    assert result.status == 0, result.err
    revisions = {path.split("/")[5] for path in requested_paths if "/resolve/" in path}
    assert revisions == {"0e84cdb9e4b826afaabca5d33ec9453b11aacef3"}
    assert [len(utterance.load()) for utterance in DataDirectory(tmp_path / "data/dev").audio.utterances] == [1600] * 8
    assert prepare_data(is_offline=True).status == 0

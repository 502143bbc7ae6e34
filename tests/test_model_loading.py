"""Which weights are loaded, what is downloaded, and which edits make a plug-in stale."""

import http.server
import json
import sys
import threading
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub.errors import GatedRepoError
from small_models import save_native_encoder

from espnet_ext.common.checkpoint import find_checkpoint
from espnet_ext.common.errors import UserError
from espnet_ext.tokenizers.encoders.options import EncoderOptions
from espnet_ext.tokenizers.encoders.upstream import weights_digest
from espnet_ext.tokenizers.encoders.upstream_loading import load_upstream
from espnet_ext.tokenizers.registry import identity_of


@pytest.fixture
def s3prl_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("s3prl.util.download._download_dir", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("family", "name"),
    [("wavlm", "wavlm_large"), ("wavlm", "wavlm_url"), ("hubert", "hubert_large_ll60k"), ("wav2vec2", "xlsr_53")],
)
def test_the_named_checkpoint_replaces_the_stock_weights(tmp_path, s3prl_cache, family, name):
    checkpoint = save_native_encoder(tmp_path / "mine.pt", family, False)
    with mock.patch("requests.get", side_effect=AssertionError("the stock weights were requested")):
        actual = load_upstream(name, checkpoint)
    assert weights_digest(actual) == weights_digest(load_upstream(f"{family}_local", checkpoint))
    assert not list(s3prl_cache.glob("*"))
    identity = EncoderOptions(upstream=name, checkpoint=checkpoint, layer=1).identity()
    assert ("replaces_stock_weights" in identity) == (name != "wavlm_url")


@pytest.mark.parametrize(("name", "cause"), [("fbank", "takes no checkpoint"), ("cvhubert", "loads several files")])
def test_a_checkpoint_that_would_be_ignored_is_refused(s3prl_cache, name, cause):
    with pytest.raises(UserError, match=cause):
        load_upstream(name, __file__)


def test_a_truncated_download_is_not_kept(tmp_path, s3prl_cache):
    checkpoint = save_native_encoder(tmp_path / "mine.pt", "hubert", False)
    content = Path(checkpoint).read_bytes()
    lengths = iter([len(content) // 2, len(content)])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: next(lengths)])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.pt"
        with pytest.raises(UserError, match="download of .* failed.*IncompleteRead"):
            load_upstream("hubert_url", url)
        assert not list(s3prl_cache.iterdir())
        expected = weights_digest(load_upstream("hubert_local", checkpoint))
        assert weights_digest(load_upstream("hubert_base", url)) == expected
        server.shutdown()
    (cached_file,) = s3prl_cache.iterdir()
    cached_file.write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match="is damaged .* and was deleted"):
        load_upstream("hubert_url", url)
    assert not cached_file.exists()


@pytest.mark.parametrize(
    ("expected", "index", "others"),
    [
        (["model.safetensors"], None, ["model.fp32-00001-of-00002.safetensors", "pytorch_model.bin"]),
        (["model-1.safetensors", "model-2.safetensors"], "model.safetensors", ["model.fp16.safetensors"]),
        (["pytorch_model.bin"], None, ["pytorch_model.fp32-00001-of-00002.bin"]),
        (["pytorch_model-1.bin", "pytorch_model-2.bin"], "pytorch_model.bin", ["pytorch_model.fp32.bin"]),
    ],
)
def test_one_copy_of_the_weights_is_downloaded(tmp_path, monkeypatch, expected, index, others):
    repository = dict.fromkeys(["config.json", *expected, *others], "{}")
    if index:
        repository[f"{index}.index.json"] = json.dumps({"weight_map": dict(enumerate(expected))})

    def download_matching_files(name, revision, allow_patterns):
        for file, content in repository.items():
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (tmp_path / file).write_text(content)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_matching_files)
    find_checkpoint("example/model", ("config.json",))
    assert sorted(file.name for file in tmp_path.iterdir() if file.suffix != ".json") == expected


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    error = GatedRepoError("401 Client Error.\n\nAccess is restricted. Please log in.", response=mock.MagicMock())
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match="is gated.*hf auth login.*Please log in"):
        find_checkpoint("example/gated", ("config.json",))


PLUGIN = """
import importlib, json, numpy
from espnet_ext.tokenizers.base import Tokenizer
from plugin_package.direct import value
from . import relative

class Plugin(Tokenizer):
    def fit(self, corpus, directory):
        import plugin_package.nested.lazy
        importlib.import_module("plugin_package.dynamic")
    def load(self, directory): ...
    def encode(self, wave): ...
"""


def test_editing_any_imported_module_makes_a_plugin_stale(tmp_path, monkeypatch):
    sources = {
        "plugin_package/main.py": PLUGIN,
        "plugin_package/direct.py": "import plugin_helper\nvalue = 1",
        "plugin_package/relative.py": "",
        "plugin_package/nested/lazy.py": "import plugin_package.main\nraise RuntimeError",
        "plugin_package/dynamic.py": "value = 1",
        "plugin_helper.py": "value = 1",
        "plugin_package/unused.py": "value = 1",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name, source in sources.items():
            before = identity_of("plugin_package.main:Plugin", {})
            (tmp_path / name).write_text(f"{source}\nedited = True")
            assert (identity_of("plugin_package.main:Plugin", {}) != before) == ("unused" not in name), name
    assert all(name.startswith("plugin_") for name in before["imports"])

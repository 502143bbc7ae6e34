"""The manual's commands and examples, run in a copy of the tone recipe."""

import re
import shutil
import sys

import pytest
from commands import ROOT, cli, shell
from pydantic import BaseModel

from espnet_ext.data.table import read_table
from espnet_ext.decoder.options import DraftOptions
from espnet_ext.recipe.config import Config, SystemSpec
from espnet_ext.recipe.methods import Experiment
from espnet_ext.recipe.yaml_file import parse_yaml
from espnet_ext.tokenizers.encoders.options import EncoderOptions
from espnet_ext.tokenizers.stable.options import StableOptions, StableTrainOptions, WarmStartOptions

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("egs2/*/asr2/README.md")]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text().replace("wav2vec2", "a").replace("whisper_base", "b")
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


@pytest.mark.parametrize(
    "page", ["recipes.md", "corpus.md", "tokenizers.md", "models.md", "scoring.md", "robustness.md"]
)
def test_the_examples_run(built, recipe, page):
    shutil.copy(read_table(recipe.folder / "data/test/wav.scp")["u74"], recipe.folder / "speech.wav")
    (recipe.folder / "corpus").symlink_to(built.folder.parent / "my corpus")
    if page == "tokenizers.md":
        assert len(blocks(page, "python")[0].splitlines()) < 40
        (recipe.folder / "local/spectral.py").write_text(blocks(page, "python")[0])
        (recipe.folder / "conf/spectral.yaml").write_text(blocks(page, "yaml")[0])
    else:
        for code in blocks(page, "python"):
            assert shell(sys.executable, "-c", code, cwd=recipe.folder).ok
    assert blocks(page, "sh")
    for script in blocks(page, "sh"):
        done = shell("bash", "-ec", script, cwd=recipe.folder)
        assert done.status == 0, done.err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("random_state=corpus.seed", "random_state=None"), "failed: the same seed"),
        (("len(self.centroids)", "3"), "integers below 3"),
        (
            ("def load", "def encode_batch(self, w): return [self.encode(x)[::-1] for x in w]\n    def load"),
            "failed: encode_batch",
        ),
        (("def encode", "def encoder"), "does not define encode"),
        (("class Spectral(", "class Spektral("), "Did you mean 'Spektral'"),
    ],
)
def test_the_conformance_check_catches_a_broken_tokenizer(built, tmp_path, monkeypatch, change, cause):
    (tmp_path / "broken.py").write_text(blocks("tokenizers.md", "python")[0].replace(*change))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "broken", raising=False)
    assert cause in cli("check-tokenizer", "broken:Spectral", built.folder / "data/train").refusal


def test_an_entry_point_registers_a_name(built, tmp_path, monkeypatch):
    (tmp_path / "registered.py").write_text(blocks("tokenizers.md", "python")[0])
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[espnet_ext.tokenizers]\nmine = registered:Spectral\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("check-tokenizer", "mine", built.folder / "data/train").ok.count("ok: ") == 7
    assert (
        "Choices: kmeans, mine, precomputed, stabletoken"
        in cli("check-tokenizer", "mien", built.folder / "data/train").refusal
    )


def test_the_config_reference_has_every_key_and_a_valid_example():
    sections = [f.annotation for f in Config.model_fields.values() if isinstance(f.default, BaseModel)]
    page = (ROOT / "docs/config.md").read_text()
    for section in (Config, SystemSpec, EncoderOptions, DraftOptions, *sections):
        assert [key for key in section.model_fields if not re.search(rf"[`.]{key}`", page)] == []
    manual = (ROOT / "docs/stabletoken.md").read_text()
    for section in (StableOptions, StableTrainOptions, WarmStartOptions):
        assert [key for key in section.model_fields if not re.search(rf"[`.]{key}`", manual)] == []
    assert len(Experiment(Config.parse(parse_yaml(blocks("config.md", "yaml")[0], ""), "")).combinations) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []

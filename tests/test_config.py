import re
from collections import Counter

import pytest
from commands import ROOT

from espnet_ext.common.errors import UserError
from espnet_ext.decoder.options import DecoderOptions, SearchOptions, TrainOptions
from espnet_ext.recipe.config import Config
from espnet_ext.recipe.methods import Experiment, Member
from espnet_ext.recipe.report.published import published
from espnet_ext.recipe.run import Run, RunOptions
from espnet_ext.recipe.yaml_file import read_yaml

PAPER = ROOT / "egs2/librispeech/asr2/conf/paper.yaml"


def experiment(path, *overrides):
    return Experiment(Config.parse(read_yaml(path, overrides), path.name))


@pytest.mark.parametrize("path", sorted(ROOT.glob("egs2/*/asr2/conf/*.yaml")), ids=lambda p: f"{p.parts[-4]}/{p.name}")
def test_shipped_configs_are_valid_and_default_ones_build_the_multi_view_system(path):
    systems = experiment(path).systems
    assert path.stem in ("stabletoken_cpu", "noise") or len(systems["multiview"].views) == 3
    assert len(systems) == 1 or path.stem in ("grid", "stabletoken_cpu", "stabletoken", "noise")


def test_the_papers_config_is_the_paper():
    config = experiment(PAPER).config
    assert [(e.upstream, e.layer) for e in config.encoders.values()] == [
        ("hubert_large_ll60k", 24),
        ("wavlm_large", 24),
        ("hf_wav2vec2_custom", 15),
    ]
    assert (config.decoder, config.train, config.search) == (DecoderOptions(), TrainOptions(), SearchOptions())
    assert (config.decoder.draft, config.decoder.ctc_weight, config.decoder.embedding_init) == (None, 0, "random")


@pytest.mark.parametrize("recipe", ["librispeech", "demo"])
def test_the_grid_has_28_systems_on_7_codebooks_and_11_bpe_models(recipe):
    grid = experiment(ROOT / f"egs2/{recipe}/asr2/conf/grid.yaml")
    assert (len(grid.systems), len(grid.tokenizers), len(grid.streams)) == (28, 7, 11)
    assert Counter(spec.method for spec in grid.config.systems.values()) == {
        **dict.fromkeys(["multi_view", "early_fusion", "tag_fusion", "pipe_fusion", "string_fusion"], 4),
        **{"single": 3, "repeat": 3, "same": 1, "split": 1},
    }


def test_published_figures_stand_only_beside_the_papers_set_up():
    def run(*overrides, train_set="train_960"):
        config = PAPER.with_name("grid.yaml")
        return Run(RunOptions(recipe=ROOT, config=config, overrides=overrides, train_set=train_set, valid_set="dev"))

    grid = run()
    assert all(
        published(grid, Member(n, view), "test_other") for n, s in grid.experiment.systems.items() for view in s.views
    )
    assert published(grid, Member("multiview", "rover"), "test_clean") == "3.03 / 1.26"
    assert published(grid, Member("singles", "oracle"), "dev/without_yodas") == "16.02 / 9.35"
    assert published(grid, Member("string_wm", "wavlm+mms"), "test_other") == "11.21 / 6.57"
    assert published(grid, Member("mms", "mms"), "dev/yodas") == "65.51 / 42.67"
    changes = "train.epochs=4", "encoders.wavlm.layer=21", "encoders.wavlm.speed=0.9", "augment.noisy_copies=1"
    for other in (*map(run, changes), run(train_set="train_clean_100")):
        assert published(other, Member("multiview", "hubert"), "test_clean") is None


def test_yaml_as_people_save_it(tmp_path):
    (tmp_path / "c.yaml").write_bytes(f"\ufeffinclude: {PAPER}\r\n\r\ntrain:\r\n\tlr: 3e-4\r\n\tepochs:\t2".encode())
    train = experiment(tmp_path / "c.yaml", "train.weight_decay=1e-3").config.train
    assert (train.lr, train.epochs, train.weight_decay, train.batch_size) == (3e-4, 2, 1e-3, 16)


def test_choices_may_be_in_any_case_and_spaces_pasted_from_a_page(tmp_path):
    typed = "precision:\xa0FP32\nnote: Auto\nnoise:\n\xa0 kinds: [Pink,\xa0BROWN]\nencoders: {mms: {layer: Auto}}"
    (tmp_path / "c.yaml").write_text(f"include: {PAPER}\n{typed}")
    config = experiment(tmp_path / "c.yaml").config
    assert (config.precision, config.note, config.noise.kinds) == ("fp32", "Auto", ["pink", "brown"])
    assert config.encoders["mms"].layer == "auto"


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.epoch=3", "train.epoch: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("encoders.mms.layr=3", "Did you mean 'layer'?"),
        ("decoder.draft.epoch=3", "Did you mean 'epochs'?"),
        ("systems.multiview.train.lrr=3", "systems.multiview.train: lrr: unknown key"),
        ("train.lr=fast", "train.lr: Input should be a valid number"),
        ("train.epochs=true", "train.epochs"),
        ("systems.multiview.of=[hubrt, mms]", "Did you mean 'hubert'?"),
        ("systems.x={method: tag_fusion, of: [mms]}", "takes two or more"),
        ("systems.rover={of: [mms]}", "reserved"),
        ("combinations.c=[multiview/mms, multiview/x]", "unknown view of multiview"),
        ("train={lr: 1, lr: 2}", "given twice"),
        ("epochs", "expected key=value"),
    ],
)
def test_mistakes_are_named(override, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        experiment(PAPER, override)

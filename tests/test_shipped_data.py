"""The data directories that the shipped recipes write pass Kaldi's sorting rules."""

import runpy
from unittest import mock

from commands import ROOT
from kaldi_rules import assert_kaldi_order


def assert_recipe_order(name, datadir, arguments, set_count):
    with mock.patch("sys.argv", ["", *map(str, arguments)]):
        runpy.run_path(str(ROOT / "egs2" / name / "asr2/local/prepare.py"), run_name="__main__")
    directories = [table.parent for table in datadir.glob("*/wav.scp")]
    assert len(directories) == set_count
    for directory in directories:
        assert_kaldi_order(directory)


def test_an4(an4, tmp_path):
    assert_recipe_order("an4", tmp_path, [an4, tmp_path], 4)


def test_librispeech(librispeech, tmp_path):
    assert_recipe_order("librispeech", tmp_path, [librispeech, tmp_path, "--sets", "train_clean_5 dev test_other"], 3)


def test_demo(tmp_path):
    with mock.patch("pathlib.Path.is_file", lambda path: path.suffix == ".wav"):  # Existing audio is not synthesised.
        assert_recipe_order("demo", tmp_path, [tmp_path], 3)

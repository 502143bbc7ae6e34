"""Files that release 0.3.0 wrote. RELEASED names a directory with its `0.3.0` subdirectory."""

import hashlib
import os
from pathlib import Path

import pytest
from commands import cli, table_of


@pytest.fixture
def release():
    if not os.environ.get("RELEASED"):
        pytest.skip("set RELEASED to run the tests on the files of earlier releases")
    return Path(os.environ["RELEASED"], "0.3.0")


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_its_packed_model_gives_the_same_words(release, precision):
    clips = sorted((release / "audio").iterdir())
    output = cli("transcribe", release / "demo_pack", *clips, "--precision", precision).ok
    assert table_of(output) == table_of((release / "expected_text").read_text())


def test_its_units_are_exported_unchanged(release):
    output = cli("export-units", release / "demo_units").ok
    assert hashlib.sha256(output.encode()).hexdigest() == (release / "expected_units.sha256").read_text().split()[0]

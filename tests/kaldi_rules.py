"""The sorting rules of Kaldi's utils/validate_data_dir.sh, checked with sort(1) as Kaldi does."""

import os
import subprocess


def assert_kaldi_order(directory):
    for name in ("wav.scp", "segments", "text", "utt2spk", "spk2utt"):
        if (directory / name).exists():
            keys = [line.split()[0] for line in (directory / name).read_bytes().splitlines()]
            assert keys == sorted(set(keys))
    utt2spk = (directory / "utt2spk").read_bytes()
    environment = os.environ | {"LC_ALL": "C"}
    assert subprocess.run(["sort", "-k2"], input=utt2spk, capture_output=True, env=environment).stdout == utt2spk
    spk2utt = [line.split() for line in (directory / "spk2utt").read_bytes().splitlines()]
    assert [key + b" " + speaker for speaker, *keys in spk2utt for key in keys] == utt2spk.splitlines()

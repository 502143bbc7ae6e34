import sys

import numpy as np
import pytest
import soundfile
import torch
from commands import shell
from sklearn.cluster import KMeans

from espnet_ext.common.compute import Compute
from espnet_ext.common.errors import UserError
from espnet_ext.data.directory import Utterance
from espnet_ext.tokenizers.base import Corpus
from espnet_ext.tokenizers.encoders.pool import EncoderPool
from espnet_ext.tokenizers.kmeans import Codebook, fit_kmeans
from espnet_ext.tokenizers.ssl import SslOptions, SslTokenizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def points(count, seed=0):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(seed)) / 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "slack"), [("fp32", 1e-5), ("bf16", 0.03)])
def test_labels_are_nearest_even_where_every_score_is_negative(device, precision, slack):
    data, centroids = torch.cat([points(500), points(100) / 100]), points(70, 1)
    distances = torch.cdist(data.double(), centroids.double()).square()
    labels = Codebook(centroids, Compute.choose(device, precision)).nearest(data.to(device)).cpu()
    assert (distances[range(600), labels] - distances.amin(1)).max() < slack


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_inertia_is_that_of_plain_lloyd(device, precision):
    data = points(9000)
    centroids = fit_kmeans(data, 50, 20, 0, Compute.choose(device, precision))
    reference = KMeans(50, init="random", n_init=1, max_iter=20, random_state=0).fit(data.numpy())
    assert torch.cdist(data, centroids).amin(1).square().sum() < 1.01 * reference.inertia_


def test_too_few_frames_are_refused():
    with pytest.raises(UserError, match="lower kmeans.clusters"):
        fit_kmeans(points(5), 10, 1, 0, Compute.choose("cpu"))


def test_units_depend_on_neither_companions_nor_cores(encoders, speech, tmp_path):
    waves = [speech[start:] for start in range(0, 40000, 4000)]
    for number, wave in enumerate(waves):
        soundfile.write(tmp_path / f"{number}.wav", wave, 16000)
    corpus = Corpus([Utterance(str(number), tmp_path / f"{number}.wav") for number in range(10)], 0)
    compute, threads = Compute.choose("cpu"), torch.get_num_threads()

    def fitted(*samples):
        pool, jobs = EncoderPool(compute), []
        for layer, frames in enumerate(samples, 1):
            options = SslOptions(
                clusters=20, sample_frames=frames, encoders=[{"checkpoint": encoders["a"], "layer": layer}]
            )
            jobs.append((SslTokenizer(options, pool), tmp_path / f"{len(samples)}-{layer}"))
            jobs[-1][1].mkdir()
        SslTokenizer.fit_together(jobs, corpus)
        jobs[0][0].load(jobs[0][1])
        return jobs[0][0]

    together = list(compute.map(fitted(300, 900).encode, waves))
    torch.set_num_threads(1)
    try:
        alone = list(compute.map(fitted(300).encode, waves[::-1]))[::-1]
    finally:
        torch.set_num_threads(threads)
    assert all(map(np.array_equal, together, alone))
    assert len(np.unique(np.concatenate(alone))) == 20


CAPPED = """
import resource, sys, numpy, psutil, torch
from pathlib import Path
from types import SimpleNamespace
from espnet_ext.common.compute import Compute
from espnet_ext.tokenizers.base import Corpus
from espnet_ext.tokenizers.ssl import SslOptions, SslTokenizer

class Layer:
    record, frames = {}, 0
    def encode_batch(self, waves):
        Layer.frames += 2000
        return [torch.rand(2000, 1024)]

def fit(utterances):
    pool = SimpleNamespace(compute=Compute.choose("cpu"), layer=lambda options: Layer())
    encoders = [{"upstream": "hubert", "layer": 1}]
    options = SslOptions(encoders=encoders, clusters=20, iterations=2, sample_frames=20000, frames_per_utterance=100)
    spoken = [SimpleNamespace(id=str(n), load=lambda: numpy.zeros(1)) for n in range(utterances)]
    SslTokenizer(options, pool).fit(Corpus(spoken, 0), Path(sys.argv[1]))

fit(4)
resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + (400 << 20)] * 2)
fit(100_000)
print(Layer.frames * 1024 * 4 >> 20)
"""


def test_it_fits_under_a_memory_cap_far_below_the_features_that_it_sees(tmp_path):
    assert int(shell(sys.executable, "-c", CAPPED, tmp_path).ok) > 3 * 400
    assert [file.name for file in sorted(tmp_path.iterdir())] == ["codebook.safetensors", "encoders.json"]

"""The paper's tokenizer: K-means over the features of one frozen encoder, or of several side by side."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from espnet_ext.common.files import atomic, read_json, seed_of, write_json
from espnet_ext.common.options import Options
from espnet_ext.common.progress import progress
from espnet_ext.data.audio import Wave
from espnet_ext.tokenizers.base import MAX_UNITS, TRAINING_FOLDER, Corpus, Tokenizer, Units
from espnet_ext.tokenizers.batching import map_waveforms, prefetch
from espnet_ext.tokenizers.encoders.options import EncoderOptions
from espnet_ext.tokenizers.sample import Sample

if TYPE_CHECKING:
    from torch import Tensor

    from espnet_ext.tokenizers.encoders.pool import Layer

_CODEBOOK = "codebook.safetensors"
_Frames = NDArray[np.float32]


class KMeansOptions(Options):
    clusters: int = Field(default=2000, ge=2, le=MAX_UNITS)
    iterations: PositiveInt = 20
    sample_frames: PositiveInt = 400_000
    frames_per_utterance: PositiveInt = 250
    standardize: bool = False


class SslOptions(KMeansOptions):
    encoders: list[EncoderOptions] = Field(min_length=1)


def extract_features(layers: "Sequence[Layer]", waves: Sequence[Wave]) -> "list[Tensor]":
    """Features side by side at the finest frame rate. A coarser layer repeats; frames that one lacks are cut."""
    import torch

    if len(layers) == 1:
        return layers[0].encode_batch(waves)
    results, hops = [], [layer.hop for layer in layers]
    for of_layers in zip(*(layer.encode_batch(waves) for layer in layers), strict=True):
        pairs = list(zip(of_layers, hops, strict=True))
        times = torch.arange(min(len(x) * hop // min(hops) for x, hop in pairs), device=of_layers[0].device) * min(hops)
        results.append(torch.cat([x[times // hop] for x, hop in pairs], dim=1))
    return results


class SslTokenizer(Tokenizer):
    Config = SslOptions
    config: SslOptions

    @classmethod
    def identity(cls, config: SslOptions) -> dict[str, Any]:
        return config.plain() | {"encoders": [encoder.identity() for encoder in config.encoders]}

    def fit(self, corpus: Corpus, directory: Path) -> None:
        self.fit_together([(self, directory)], corpus)

    @classmethod
    def fit_together(cls, jobs: Sequence[tuple[Self, Path]], corpus: Corpus) -> None:
        """One pass of each encoder fills every sample. Samples wait on disk, and only one is in memory at a time."""
        for tokenizer, _ in jobs:
            tokenizer.layers = [tokenizer.encoders.layer(options) for options in tokenizer.config.encoders]
        samples = [Sample(folder / TRAINING_FOLDER, tokenizer.config.sample_frames) for tokenizer, folder in jobs]

        def sample_batch(indices: Sequence[int], waves: Sequence[Wave]) -> list[list[tuple[Sample, _Frames]]]:
            seeds = [seed_of(corpus.seed, corpus.utterances[index].id) for index in indices]
            results: list[list[tuple[Sample, _Frames]]] = [[] for _ in indices]
            for sample, (tokenizer, _) in zip(samples, jobs, strict=True):
                if sample.wants(indices[-1]):
                    selected = tokenizer._sample_frames(waves, seeds)
                    for result, index, frames in zip(results, indices, selected, strict=True):
                        result += [(sample, frames)] if sample.wants(index) else []
            return results

        remaining = (index for index in range(len(corpus.utterances)) if any(sample.wants(index) for sample in samples))
        compute, kept_at = jobs[0][0].encoders.compute, time.monotonic()
        with progress(None, "sampling features", sum(one.lacking for one in samples)) as bar:
            loaded = prefetch(lambda index: (index, corpus.utterances[index].load()), remaining, compute)
            for _, sampled in map_waveforms(sample_batch, loaded, compute):
                bar.update(sum(sample.add(frames) for sample, frames in sampled or ()))
                if time.monotonic() - kept_at > corpus.resources.checkpoint_seconds:
                    kept_at = time.monotonic()
                    for one in samples:
                        one.keep()
        for one in samples:
            one.keep()
        for (tokenizer, directory), one in zip(jobs, samples, strict=True):
            tokenizer._cluster(directory, one, corpus.seed)
        for _, directory in jobs:
            shutil.rmtree(directory / TRAINING_FOLDER)

    def _sample_frames(self, waves: Sequence[Wave], seeds: Sequence[int]) -> list[_Frames]:
        count, pairs = self.config.frames_per_utterance, zip(extract_features(self.layers, waves), seeds, strict=True)
        return [x[np.random.default_rng(seed).permutation(len(x))[:count]].cpu().numpy() for x, seed in pairs]

    def _cluster(self, directory: Path, sample: Sample, seed: int) -> None:
        from safetensors.torch import save_file

        from espnet_ext.tokenizers.kmeans import fit_kmeans, read_normalised

        config, compute = self.config, self.encoders.compute
        if not (kept := directory / TRAINING_FOLDER / _CODEBOOK).is_file():  # A kill loses one codebook at most.
            points, mean, scale = read_normalised(sample.file, sample.width, config.standardize, compute)
            centroids = fit_kmeans(points, config.clusters, config.iterations, seed, compute)
            with atomic(kept) as scratch:
                save_file({"centroids": centroids, "mean": mean, "scale": scale}, scratch)
        shutil.copyfile(kept, directory / _CODEBOOK)
        write_json(directory / "encoders.json", [layer.record for layer in self.layers])

    def load(self, directory: Path) -> None:
        import torch

        from espnet_ext.common.checkpoint import read_tensors
        from espnet_ext.common.compute import Compute
        from espnet_ext.tokenizers.kmeans import Codebook

        device, stored = self.encoders.compute.device, read_tensors(directory / _CODEBOOK)
        self.records = read_json(directory / "encoders.json")
        self.layers = [self.encoders.layer(*pair) for pair in zip(self.config.encoders, self.records, strict=True)]
        self.centroids, self.n_units = stored["centroids"], len(stored["centroids"])
        self.mean, self.scale = stored["mean"].to(device), stored["scale"].to(device)
        self.codebook = Codebook(self.centroids, Compute(device, torch.float32))

    def encode(self, wave: Wave) -> Units:
        return self.encode_batch([wave])[0]

    def encode_batch(self, waves: Sequence[Wave]) -> list[Units]:
        import torch

        features = extract_features(self.layers, waves)
        units = self.codebook.nearest(torch.cat(features).sub_(self.mean).div_(self.scale)).cpu().numpy()
        return np.split(units, np.cumsum(list(map(len, features)))[:-1])

    def unit_vectors(self) -> NDArray[np.float32]:
        return self.centroids.numpy()

    def base_models(self) -> list[dict[str, Any]]:
        return list(self.records)

    @classmethod
    def base_model_places(cls, config: SslOptions) -> list[str | None]:
        return [encoder.checkpoint for encoder in config.encoders]

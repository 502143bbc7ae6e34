"""FLAC files to units, with new files in every round.

On a CPU the peer is ESPnet's asr2 path: S3prlFrontend, and labels in NumPy. On a GPU it is transformers in bf16, with
length-sorted batches, audio read ahead on threads, and labels on the device.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from harness import Contender, arguments, matmul_share, race, report
from inputs import cached, get_large_encoder, make_hubert_large, speech
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

from espnet_ext.common.compute import Compute, native_dtype
from espnet_ext.common.parallel import ordered_map
from espnet_ext.data.directory import Utterance
from espnet_ext.tokenizers.base import Corpus
from espnet_ext.tokenizers.batching import map_waveforms, prefetch, tokenize_batch
from espnet_ext.tokenizers.encoders.pool import EncoderPool
from espnet_ext.tokenizers.ssl import SslOptions, SslTokenizer

FRONT_END_FLOPS = 98e6  # For each frame.
CHECKED, PEER_BATCH_SIZE = 2, 32
Rounds = list[list[Utterance]]  # The first one warms up.


def load_centroids(directory: Path) -> torch.Tensor:
    stored = load_file(directory / "codebook.safetensors")
    return stored["centroids"] * stored["scale"] + stored["mean"]


def build_tokenizer(encoder: dict[str, Any], device: str) -> SslTokenizer:
    options = SslOptions(
        encoders=[encoder], sample_frames=60_000 if device == "cuda" else 6000, frames_per_utterance=1000
    )
    return SslTokenizer(options, EncoderPool(Compute.choose(device)))


def fit_codebook(encoder: dict[str, Any], device: str, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    build_tokenizer(encoder, device).fit(Corpus(speech("train-clean-5")[::-1], 0), directory)


def ours(encoder: dict[str, Any], device: str, directory: Path, rounds: Rounds) -> Contender:
    tokenizer, remaining = build_tokenizer(encoder, device), iter(rounds)
    tokenizer.load(directory)
    compute = tokenizer.encoders.compute

    def tokenize(utterances: list[Utterance]) -> list[Any]:
        loaded = prefetch(lambda utterance: (utterance.id, utterance.load()), utterances, compute)
        return [units[0] for _, units in map_waveforms(lambda _, x: tokenize_batch([tokenizer], x), loaded, compute)]

    return Contender(
        lambda: tokenize(next(remaining)), evidence=lambda: tokenize(rounds[1][: 50 if compute.is_gpu else CHECKED])
    )


def run_espnet(encoder: dict[str, Any], device: str, directory: Path, rounds: Rounds, half: bool = False) -> Contender:
    from espnet2.asr.frontend.s3prl import S3prlFrontend

    names = {"upstream": encoder["upstream"], "path_or_url": encoder["checkpoint"]}
    frontend, remaining = S3prlFrontend(frontend_conf=names, layer=encoder["layer"]).eval(), iter(rounds)
    centroids = load_centroids(directory).numpy().T
    norms = np.square(centroids).sum(0)

    @torch.inference_mode()
    def iter_features(utterances: list[Utterance]) -> Iterator[Any]:
        for utterance in utterances:  # On a CPU, padding costs more than batching gains.
            wave = torch.from_numpy(utterance.load())
            with torch.autocast(device, torch.bfloat16, enabled=half):
                features = frontend(wave[None], torch.tensor([len(wave)]))[0][0]
            yield features.float().numpy()

    def run() -> list[Any]:
        return [(norms - 2 * features @ centroids).argmin(1) for features in iter_features(next(remaining))]

    return Contender(run, evidence=lambda: list(iter_features(rounds[1][:CHECKED])))


def run_transformers(encoder: dict[str, Any], device: str, directory: Path, rounds: Rounds) -> Contender:
    from transformers import AutoModel

    torch.backends.cuda.enable_cudnn_sdp(False)  # With new lengths in every batch, the peer is far slower with it.
    model = AutoModel.from_pretrained(encoder["checkpoint"], dtype=torch.bfloat16).to(device).eval()
    centroids, remaining = load_centroids(directory).to(device), iter(rounds)
    sizes = {utterance.id: soundfile.info(utterance.source).frames for utterance in speech("train-clean-5")}

    def collate(batch: list[Utterance]) -> tuple[torch.Tensor, torch.Tensor]:
        waves = [utterance.load() for utterance in batch]
        padded = pad_sequence([torch.from_numpy((x - x.mean()) / np.sqrt(x.var() + 1e-7)) for x in waves], True)
        # Whole seconds give cuDNN few shapes to plan its convolutions for.
        return torch.nn.functional.pad(padded, (0, -padded.shape[1] % 16_000)).pin_memory(), torch.tensor(
            list(map(len, waves))
        )

    @torch.inference_mode()
    def tokenize(utterances: list[Utterance]) -> list[Any]:
        batches = [utterances[start : start + PEER_BATCH_SIZE] for start in range(0, len(utterances), PEER_BATCH_SIZE)]
        labels, frame_counts = [], []
        for samples, lengths in ordered_map(collate, batches, 8):
            mask = torch.arange(samples.shape[1], device=device) < lengths.to(device, non_blocking=True)[:, None]
            states = model(samples.to(device, non_blocking=True).to(model.dtype), mask).last_hidden_state
            labels += list((centroids.square().sum(1) - 2 * states.float() @ centroids.T).argmin(2))
            frame_counts += ((lengths - 80) // 320).tolist()
        return [row.cpu().numpy()[:count] for row, count in zip(labels, frame_counts, strict=True)]

    @torch.no_grad()
    def evidence() -> list[Any]:
        """The plain reference: fp32 features, one utterance at a time."""
        pairs = (collate([utterance]) for utterance in rounds[1][:CHECKED])
        return [model.float()(x[:, :n].to(device)).last_hidden_state[0].cpu().numpy() for x, (n,) in pairs]

    return Contender(lambda: tokenize(sorted(next(remaining), key=lambda u: -sizes[u.id])), evidence=evidence)


def compare_units(units: list[Any], exact_features: list[Any], centroids: torch.Tensor) -> dict[str, float]:
    """Against the peer's fp32 features: the share of equal units, and the relative rise in squared distance."""
    features = np.concatenate([x[: len(row)] for row, x in zip(units, exact_features, strict=False)])
    distances = torch.cdist(torch.from_numpy(features).double(), centroids.double()).square()
    chosen = torch.from_numpy(np.concatenate(units[:CHECKED])).long()
    return {
        "units_as_in_fp32": float((chosen == distances.argmin(1)).double().mean()),
        "excess_distortion": float(distances.gather(1, chosen[:, None]).sum() / distances.amin(1).sum() - 1),
    }


def list_cases(device: str) -> dict[str, tuple[dict[str, Any], int]]:
    """Each case's encoder and hidden size."""
    if device == "cuda":
        families = "hubert", "wavlm"
        return {
            f"{name}_large_24": ({"checkpoint": str(get_large_encoder(name)), "layer": 24}, 1024) for name in families
        }
    large = {"upstream": "hubert_local", "checkpoint": str(cached("hubert.pt", make_hubert_large)), "layer": 24}
    base = {"upstream": "hf_wav2vec2_custom", "checkpoint": "facebook/wav2vec2-base-960h", "layer": 10}
    return {"hubert_large_24": (large, 1024), "wav2vec2_base_10": (base, 768)}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--utterances", type=int, help="in a round: 8 on a CPU, 1000 on a GPU")
    args = parser.parse_args()
    on_gpu, files, cases = args.device == "cuda", cycle(speech("train-clean-5")), {}
    count = args.utterances or (1000 if on_gpu else 8)
    rounds = [list(islice(files, size)) for size in (count // 2 if on_gpu else 1, *[count] * args.rounds)]
    frames = [soundfile.info(utterance.source).frames / 320 for utterance in chain(*rounds[1:])]
    for name, (encoder, width) in list_cases(args.device).items():
        directory = cached(f"codebook-{name}-{args.device}", partial(fit_codebook, encoder, args.device))
        given = encoder, args.device, directory, rounds
        makers = {"ours": partial(ours, *given), "peer": partial(run_transformers if on_gpu else run_espnet, *given)}
        if not on_gpu and native_dtype(torch.device("cpu")) == torch.bfloat16:
            makers["peer_bf16"] = partial(run_espnet, *given, half=True)
        figures, results = race(makers, args)
        totals = {contender: sum(runs) for contender, runs in figures["runs"].items()}
        flops = sum(n * (FRONT_END_FLOPS + encoder["layer"] * (24 * width**2 + 4 * n * width)) for n in frames)
        cases[name] = (
            figures | matmul_share(flops, totals["ours"], args.device) | {"ratio": totals["peer"] / totals["ours"]}
        )
        cases[name]["times_real_time"] = {contender: sum(frames) / 50 / total for contender, total in totals.items()}
        cases[name] |= compare_units(results["ours"], results["peer"], load_centroids(directory))
    worst = min(cases.values(), key=lambda case: case["ratio"])
    # Random weights put many frames almost midway between two centroids, so equal units are no fair criterion.
    agree = all(case["excess_distortion"] < 0.01 for case in cases.values())
    report(args, {key: worst[key] for key in ("ratio", "seconds", "memory_gb")} | {"agree": agree, "cases": cases})


if __name__ == "__main__":
    main()

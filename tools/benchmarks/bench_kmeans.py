"""K-means with K = 2000 and 20 passes, from a file of float32 features to centroids.

On a CPU: 100,000 wav2vec2-base frames of real speech, against faiss and ESPnet's MiniBatchKMeans.
On a GPU: 1,000,000 x 1024 points from a Gaussian mixture, against Lloyd's algorithm in PyTorch with TF32.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Contender, arguments, matmul_share, race, report
from inputs import cached, speech

CLUSTERS, PASSES, HELD_OUT = 2000, 20, 20_000
SHAPES = {"cpu": (100_000, 768), "cuda": (1_000_000, 1024)}


def draw_mixture(folder: Path) -> None:
    import torch

    torch.manual_seed(0)
    (count, width), components = SHAPES["cuda"], 5000
    centers = torch.randn(components, width, device="cuda") / torch.arange(1, width + 1, device="cuda").sqrt()
    folder.mkdir(exist_ok=True)
    for name, rows in (("training", count), ("held_out", HELD_OUT)):
        points = centers[torch.randint(components, (rows,))] + 0.1 * torch.randn(rows, width, device="cuda")
        points.cpu().numpy().tofile(folder / name)


def extract(folder: Path) -> None:
    from espnet_ext.common.compute import Compute
    from espnet_ext.tokenizers.encoders.options import EncoderOptions
    from espnet_ext.tokenizers.encoders.pool import EncoderPool

    compute, parts, count = Compute.choose(), [], SHAPES["cpu"][0]
    layer = EncoderPool(compute).layer(EncoderOptions(checkpoint="facebook/wav2vec2-base-960h", layer=10))
    for features in compute.map(lambda utterance: layer(utterance.load()).cpu().numpy(), speech("train-clean-5")):
        parts.append(features)
        if sum(map(len, parts)) >= count + HELD_OUT:
            break
    folder.mkdir(exist_ok=True)
    np.concatenate(parts)[:count].tofile(folder / "training")
    np.concatenate(parts)[count:].tofile(folder / "held_out")


def read(file: Path, device: str = "cpu") -> Any:
    return np.fromfile(file, np.float32).reshape(-1, SHAPES[device][1])


def ours(folder: Path, device: str) -> Contender:
    from espnet_ext.common.compute import Compute
    from espnet_ext.tokenizers.kmeans import fit_kmeans, read_normalised

    def run(passes: int = PASSES) -> Any:
        points, mean, scale = read_normalised(folder / "training", SHAPES[device][1], False, Compute.choose(device))
        return (fit_kmeans(points, CLUSTERS, passes, 0, Compute.choose(device)) * scale + mean).numpy()

    return Contender(run, lambda: run(1))


def run_faiss(folder: Path, device: str) -> Contender:
    import faiss

    def run(passes: int = PASSES) -> Any:
        model = faiss.Kmeans(SHAPES[device][1], CLUSTERS, niter=passes)
        model.train(read(folder / "training"))
        return model.centroids

    return Contender(run, lambda: run(1))


def run_torch(folder: Path, device: str) -> Contender:
    import torch

    torch.set_float32_matmul_precision("high")

    def run(passes: int = PASSES) -> Any:
        points = torch.from_numpy(read(folder / "training", device)).to(device)
        centroids = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(1))[:CLUSTERS]]
        for _ in range(passes):
            offsets = centroids.square().sum(1) / -2
            labels = torch.cat([torch.addmm(offsets, rows, centroids.T).argmax(1) for rows in points.split(1 << 16)])
            counts = torch.bincount(labels, minlength=CLUSTERS)[:, None]
            centroids = torch.where(
                counts > 0, torch.zeros_like(centroids).index_add_(0, labels, points) / counts, centroids
            )
        return centroids.cpu().numpy()

    return Contender(run, lambda: run(1))


def minibatch(folder: Path, device: str) -> Contender:
    """ESPnet's settings, but with one start where it takes 20, which would not end in ten minutes."""
    from sklearn.cluster import MiniBatchKMeans

    settings = {"batch_size": 10_000, "n_init": 1, "max_iter": 100, "max_no_improvement": 100, "reassignment_ratio": 0}
    model = MiniBatchKMeans(CLUSTERS, random_state=0, compute_labels=False, **settings)
    return Contender(lambda: model.fit(read(folder / "training")).cluster_centers_, lambda: None)


def inertia(points: Any, centroids: Any) -> float:
    points, centroids = (values.astype(float) - points.mean(0) for values in (points, centroids))
    return float(((np.square(centroids).sum(1) - 2 * points @ centroids.T).min(1) + np.square(points).sum(1)).mean())


def main() -> None:
    from espnet_ext.tokenizers.kmeans import strides

    args = arguments(__doc__).parse_args()
    (count, width), on_gpu = SHAPES[args.device], args.device == "cuda"
    folder = cached("mixture", draw_mixture) if on_gpu else cached("features", extract)
    contenders = {"ours": ours} | ({"peer": run_torch} if on_gpu else {"peer": run_faiss, "minibatch": minibatch})
    makers = {name: partial(make, folder, args.device) for name, make in contenders.items()}
    figures, centroids = race(makers, args, once=("minibatch",))
    held_out = {name: inertia(read(folder / "held_out", args.device), own) for name, own in centroids.items()}
    figures["held_out_inertia_over_peer"] = {name: value / held_out["peer"] for name, value in held_out.items()}
    rows = sum(count // stride for stride in strides(PASSES, count // CLUSTERS))
    figures |= matmul_share(2 * rows * CLUSTERS * width, figures["seconds"]["ours"], args.device)
    report(args, figures | {"agree": held_out["ours"] <= 1.005 * held_out["peer"]})


if __name__ == "__main__":
    main()

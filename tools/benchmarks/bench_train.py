"""Optimizer steps at Qwen2.5-0.5B's shape, against transformers with peft, and with Liger on a GPU.

Every step has new lengths. Both sides train on the same utterances in a round: ours in random order, as the recipe
draws them, and the peer in length-sorted batches.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from harness import Contender, arguments, matmul_share, race, report
from inputs import END, QWEN_BODY, QWEN_HEAD, cached, make_qwen
from qwen import VOCABULARY, draw_examples, fill_adapter, load_with_peft, peer_dtype, speech_rows
from torch.nn.utils.rnn import pad_sequence

from espnet_ext.decoder.examples import Example

Rounds = Sequence[list[Example]]  # The first one warms up.


def flatten_gradients(adapter: dict[str, Any]) -> Any:
    return torch.cat([adapter[name].grad.flatten() for name in sorted(adapter)]).cpu().numpy()


def split_batches(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


def ours(directory: Path, device: str, rounds: Rounds, batch_size: int, cuda_graphs: bool) -> Contender:
    from espnet_ext.common.checkpoint import LLM_FILES, find_checkpoint
    from espnet_ext.common.compute import Compute
    from espnet_ext.decoder.model import SpeechLlm
    from espnet_ext.decoder.options import DecoderOptions, TrainOptions
    from espnet_ext.decoder.spelling import TokenSpelling
    from espnet_ext.decoder.text import TextCodec
    from espnet_ext.decoder.training import make_optimizer
    from espnet_ext.training.placement import ResourceOptions
    from espnet_ext.training.step import run_batch, run_step

    llm, ids, compute = find_checkpoint(str(directory), LLM_FILES), torch.arange(END + 1), Compute.choose(device)
    spelling = TokenSpelling(ids.numpy(), TextCodec(llm, False))
    model = SpeechLlm(llm, DecoderOptions(), VOCABULARY, {}, ids, spelling, END, compute).to(device)
    if cuda_graphs:
        model.enable_cuda_graphs()
    optimizer, tokens = make_optimizer(model, TrainOptions()), ResourceOptions().tokens_a_pass(device == "cuda")
    scaler, remaining = torch.amp.GradScaler(device, enabled=False), iter(rounds)

    def run() -> None:
        for batch in split_batches(next(remaining), batch_size):
            run_step(model, batch, optimizer, scaler, tokens, 1.0)

    def evidence() -> tuple[float, Any]:
        fill_adapter(model.adapter)
        model.speech.rows.data.copy_(speech_rows())
        return float(run_batch(model, rounds[0][:1], tokens, scaler)[0][0]), flatten_gradients(model.adapter)

    return Contender(run, evidence=evidence)


def collate(model: Any, table: torch.Tensor, batch: list[Example]) -> dict[str, Any]:
    """Padding on the right needs no mask in a causal model, and without one the fused attention kernel is used."""
    speech_ids = pad_sequence(
        [torch.tensor([*e.prompt.ids.tolist(), *[-1] * (len(e.text) + 1)]) for e in batch], True, -1
    )
    labels = pad_sequence(
        [torch.tensor([*[-100] * len(e.prompt.ids), *e.text.tolist(), END]) for e in batch], True, -100
    )
    speech_ids, labels = speech_ids.to(table.device, non_blocking=True), labels.to(table.device, non_blocking=True)
    text = model.get_input_embeddings()(labels.clamp(min=0))
    speech = F.embedding(speech_ids.clamp(min=0), table).to(text.dtype)
    return {"inputs_embeds": torch.where(speech_ids[:, :, None] >= 0, speech, text), "labels": labels}


def peer(directory: Path, device: str, rounds: Rounds, batch_size: int) -> Contender:
    model, adapter = load_with_peft(directory, peer_dtype(device), device, liger=device == "cuda")
    table, remaining = speech_rows().to(device).requires_grad_(), iter(rounds)
    trained = [table, *adapter.values()]
    optimizer = torch.optim.AdamW(trained, 2e-4, weight_decay=0.01, fused=True)
    model.train()

    def run() -> None:
        for batch in split_batches(sorted(next(remaining), key=lambda example: -example.length), batch_size):
            model(**collate(model, table, batch), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    def evidence() -> tuple[float, Any]:
        """The plain reference: fp32, from the first weights, with the softmax over text tokens."""
        model.float()
        fill_adapter(adapter)
        batch = collate(model, speech_rows().to(device), rounds[0][:1])
        logits = model(inputs_embeds=batch["inputs_embeds"]).logits[0, :-1, : END + 1]
        loss = F.cross_entropy(logits, batch["labels"][0, 1:])
        loss.backward()
        return loss.item(), flatten_gradients(adapter)

    return Contender(run, evidence=evidence)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--utterances", type=int, help="in a batch: 16, or 4 on a CPU for the peer's memory")
    parser.add_argument("--steps", type=int, help="in a round: 50 on a GPU, 1 on a CPU")
    parser.add_argument("--cuda-graphs", action="store_true", help="as resources.cuda_graphs")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    batch_size, steps = args.utterances or (16 if on_gpu else 4), args.steps or (50 if on_gpu else 1)
    counts = [batch_size * steps if on_gpu else 2, *[batch_size * steps] * args.rounds]
    rounds = [draw_examples("train-clean-5", count, seed) for seed, count in enumerate(counts)]
    given = cached("qwen", make_qwen), args.device, rounds, batch_size
    figures, results = race({"ours": partial(ours, *given, args.cuda_graphs), "peer": partial(peer, *given)}, args)
    (loss, gradient), (plain_loss, plain_gradient) = results["ours"], results["peer"]
    errors = {"loss_error": abs(loss / plain_loss - 1)}
    errors["gradient_error"] = float(np.linalg.norm(gradient - plain_gradient) / np.linalg.norm(plain_gradient))
    # Rounds differ in their tokens, so the rates are taken over all of them.
    examples, totals = list(chain(*rounds[1:])), {name: sum(runs) for name, runs in figures["runs"].items()}
    tokens, targets = sum(e.length for e in examples), sum(len(e.text) + 1 for e in examples)
    figures |= {"ratio": totals["peer"] / totals["ours"], "tokens_per_step": tokens / (steps * args.rounds)}
    figures |= {"tokens_per_second": {name: tokens / total for name, total in totals.items()}}
    figures |= matmul_share(4 * (tokens * QWEN_BODY + targets * QWEN_HEAD), totals["ours"], args.device)
    report(args, figures | errors | {"agree": errors["loss_error"] < 0.005 and errors["gradient_error"] < 0.05})


if __name__ == "__main__":
    main()

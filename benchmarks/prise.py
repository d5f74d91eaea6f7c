"""Seconds for stage 3's targets and for its decoder loss, each beside the plain loop.

The targets' peer encodes the rest of the episode afresh at every step, with Hugging Face's
`tokenizers`. The codes are a million steps of runs of random lengths, in episodes as long as
LIBERO's. The loss's peer runs the published decoder once for each token and step, forward and
backward. Both pairs are first checked to give the same results. `ours` and `peer` are those of
the pair with the smaller ratio.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robowb.base.processes import cores
from robowb.methods.prise.bpe import GAP, Vocabulary, end_to_end, spelt, trained_tokenizer
from robowb.methods.prise.config import NetworkConfig, Shapes
from robowb.methods.prise.model import TokenHead
from robowb.methods.prise.networks import Skills

STEPS = 1_000_000
EPISODE = 160
CODES = 10
LIMITS = (200, 5, 20)
BATCH = 64
ROUNDS = 3


def compared(ours: Callable[[], Any], peer: Callable[[], Any]) -> dict[str, float]:
    """The medians of alternating rounds."""
    seconds: dict[Any, list[float]] = {ours: [], peer: []}
    for number in range(ROUNDS):
        for side in list(seconds)[:: -1 if number % 2 else 1]:
            began = time.perf_counter()
            side()
            seconds[side].append(time.perf_counter() - began)
    mine, theirs = map(statistics.median, seconds.values())
    return {"ours": round(mine, 4), "peer": round(theirs, 4), "ratio": round(theirs / mine, 1)}


def targets(episodes: Any, vocabulary: Vocabulary) -> dict[str, float]:
    tokenizer = trained_tokenizer(episodes, CODES, *LIMITS)

    def ours() -> Any:
        found = vocabulary.targets(end_to_end(episodes))
        return found[found != GAP]

    def peer() -> list[int]:
        words = map(spelt, episodes.tolist())
        return [tokenizer.encode(word[t:]).ids[0] for word in words for t in range(len(word))]

    assert np.array_equal(found := ours(), peer()) and len(found) == STEPS
    return compared(ours, peer)


def decoder_loss(vocabulary: Vocabulary, device: torch.device) -> dict[str, float]:
    design = NetworkConfig(vision="none")
    skills = Skills(design, Shapes([], 9, "raw", 0, 7))
    head = TokenHead(skills, vocabulary.tokens, True).to(device)
    book = skills.codebook.detach()
    z = torch.randn(BATCH, design.horizon, design.width)
    action = torch.rand(BATCH, design.horizon, 7)
    z = z.to(device)
    action = action.to(device)
    book = book.to(device)
    valid = torch.rand(BATCH, design.horizon, device=device) < 0.98

    def gradients(costs: Tensor) -> list[Tensor]:
        torch.manual_seed(0)
        loss = (torch.nn.functional.gumbel_softmax(head.policy(z[:, 0])) * costs).sum(1).mean()
        return [own.cpu() for own in (loss, *torch.autograd.grad(loss, list(head.parameters())))]

    def ours() -> list[Tensor]:
        return gradients(head.token_costs(z, book, action, valid))

    def peer() -> list[Tensor]:
        costs = [
            sum(
                head.decoder.cost(z[:, k] + book[code], action[:, k]) * valid[:, k]
                for k, code in enumerate(token[: design.horizon])
            )
            for token in head.tokens
        ]
        return gradients(torch.stack(costs, 1))  # type: ignore[arg-type]

    for mine, theirs in zip(ours(), peer(), strict=True):
        assert (mine - theirs).norm() <= 1e-3 * theirs.norm()
    return compared(ours, peer)


def main() -> None:
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    codes = rng.integers(CODES, size=STEPS).repeat(rng.geometric(0.2, STEPS))[:STEPS]
    episodes = codes.reshape(-1, EPISODE)
    vocabulary = Vocabulary.learn(episodes, CODES, *LIMITS)
    assert len(vocabulary) == LIMITS[0]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    found = {"targets": targets(episodes, vocabulary)}
    print(f"targets: {found['targets']}", flush=True)
    found["decoder_loss"] = decoder_loss(vocabulary, device)
    smaller = min(found.values(), key=lambda pair: pair["ratio"])
    print(
        json.dumps({**smaller, "unit": "seconds", **found, "device": str(device), "cores": cores()})
    )


if __name__ == "__main__":
    main()

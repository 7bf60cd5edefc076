"""Turns logits into tokens and logprobs. A row's outcome depends on nothing else in its batch."""

import hashlib
import math
import struct
from collections import Counter

import torch

from ..wire import worker_pb2 as pb
from .step import Draw, Scores

_GREEDY_BELOW = 1e-5
# Sorting a whole vocabulary takes longer than a small model's step, so top_p looks at few first.
_FIRST_CANDIDATES = 64


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends only on its arguments."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, choice, position), digest_size=8).digest()
    return math.ldexp(int.from_bytes(digest, "little") >> 11, -53)


def score(logits: torch.Tensor, token: int, alternatives: int) -> Scores:
    """The model's own logprobs, before penalties, temperature and truncation."""
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(min(alternatives, len(logprobs)))
    return Scores(
        chosen=float(logprobs[token]), top_ids=top.indices.tolist(), top_values=top.values.tolist()
    )


def sample(logits: torch.Tensor, draw: Draw) -> int:
    logits = adjust(logits, draw)
    if draw.sampling.temperature < _GREEDY_BELOW:
        return int(logits.numpy().argmax())  # ten times as fast as torch's
    tokens, weights = candidates(logits, draw.sampling)
    cumulative = weights.cumsum(0, dtype=torch.float64)
    point = uniform(draw.sampling.seed, draw.choice, len(draw.generated)) * cumulative[-1]
    index = int(torch.searchsorted(cumulative, point, right=True))
    return index if tokens is None else int(tokens[index])


def adjust(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    """Apply the penalties, logit_bias and min_tokens. The argument is left as it is."""
    sampling, original = draw.sampling, logits

    def change(tokens: list[int], values: torch.Tensor) -> torch.Tensor:
        own = logits.clone() if logits is original else logits
        own[tokens] = values.nan_to_num()
        return own

    if sampling.repetition_penalty != 1:
        seen, penalty = list({*draw.prompt, *draw.generated}), sampling.repetition_penalty
        values = logits[seen]
        logits = change(seen, torch.where(values > 0, values / penalty, values * penalty))
    if draw.generated and (sampling.frequency_penalty or sampling.presence_penalty):
        counts = Counter(draw.generated)
        cost = torch.tensor(list(counts.values())) * sampling.frequency_penalty
        logits = change(list(counts), logits[list(counts)] - cost - sampling.presence_penalty)
    if bias := dict(sampling.logit_bias):
        logits = change(list(bias), logits[list(bias)] + torch.tensor(list(bias.values())))
    if len(draw.generated) < sampling.min_tokens and sampling.stop_token_ids:
        logits = change(list(sampling.stop_token_ids), torch.tensor(-math.inf))
    return logits


def candidates(
    logits: torch.Tensor, sampling: pb.Sampling
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The tokens left by top_k, top_p and min_p, in that order, and their relative weights.

    None stands for the whole vocabulary.
    """
    # The best token has weight 1. The floor keeps exp away from subnormals, which are slow.
    exponents = (logits - logits.max()) / sampling.temperature
    weights = exponents.clamp(min=-80).exp_().masked_fill_(exponents < -80, 0)
    tokens = None
    if 0 < sampling.top_k < len(weights):
        weights, tokens = weights.topk(sampling.top_k)
    if sampling.top_p < 1:
        weights, nucleus = _nucleus(weights, sampling.top_p)
        tokens = nucleus if tokens is None else tokens[nucleus]
    if sampling.min_p > 0:
        weights = weights.masked_fill(weights < sampling.min_p, 0)
    return tokens, weights


def _nucleus(weights: torch.Tensor, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    wanted = top_p * weights.sum(dtype=torch.float64)
    count = _FIRST_CANDIDATES
    while True:
        top = weights.topk(min(count, len(weights)))
        kept = int(torch.searchsorted(top.values.cumsum(0, dtype=torch.float64), wanted)) + 1
        if kept <= len(top.values) or count >= len(weights):
            return top.values[:kept], top.indices[:kept]
        count *= 8

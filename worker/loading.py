"""Builds a worker's engine from its settings."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ..engine.experts.shares import home_share
from ..engine.kernels.backends import load_kernels
from ..engine.kernels.interface import LATENT_LAYOUT, LAYOUT, Kernels
from ..engine.models.decoder import Decoder
from ..engine.models.families import read_spec
from ..engine.models.weights import Weights
from ..engine.runner import Runner
from ..kvtransfer.agent import Pages
from ..wire import worker_pb2 as pb
from ..wire.checkpoint import Checkpoint
from ..wire.errors import StartupError
from ..wire.pages import PAGE_TOKENS
from ..wire.settings import CommonSettings, EngineSettings
from . import limits, sizing
from .group.seat import Seat


@dataclass(frozen=True)
class Engine:
    settings: EngineSettings
    folder: Path
    kernels: Kernels
    runner: Runner
    pages: Pages  # the runner's cache, as bytes
    format: pb.KvFormat
    config_digest: str
    vocabulary: int
    max_model_len: int


def load_engine(
    common: CommonSettings, settings: EngineSettings, seat: Seat | None = None
) -> Engine:
    checkpoint = Checkpoint.find(common.model)
    spec = read_spec(checkpoint)
    seat = seat or Seat(rank=0, size=1, peers=[], timeout=0)
    memory = limits.available_memory() // seat.neighbours
    size = sizing.fit(
        checkpoint, spec, settings, common.max_model_len, ranks=[seat.size], memory=memory
    )
    threads = settings.threads or max(limits.usable_cores() // seat.neighbours, 1)
    kernels = load_kernels(settings.backend, threads)
    weights = Weights(checkpoint, settings.dtype)
    kv_dtype = sizing.kv_cache_dtype(settings)
    try:
        runner = Runner(
            Decoder(spec, kernels, weights),
            kernels,
            pages=size.kv_tokens // PAGE_TOKENS,
            kv_dtype=getattr(torch, kv_dtype),
            max_tokens=settings.max_num_batched_tokens,
            max_sequences=min(settings.max_num_seqs, settings.max_num_batched_tokens),
            max_length=size.max_model_len,
        )
        if spec.experts:
            runner.hold_experts([home_share(spec.experts, seat.size, seat.rank)])
    except MemoryError as error:
        raise StartupError(f"not enough memory to load {common.model}: {error}") from error
    pages = runner.cache.flatten(1).view(torch.uint8).numpy()
    kv_format = pb.KvFormat(
        weights=weights.identity(),
        dtype=str(weights.dtype).removeprefix("torch."),
        kv_cache_dtype=kv_dtype,
        page_tokens=PAGE_TOKENS,
        page_bytes=pages.shape[1],
        layout=LATENT_LAYOUT if spec.latent else LAYOUT,
    )
    return Engine(
        settings=settings,
        folder=checkpoint.folder,
        kernels=kernels,
        runner=runner,
        pages=pages,
        format=kv_format,
        config_digest=checkpoint.config_digest(),
        vocabulary=spec.vocabulary,
        max_model_len=size.max_model_len,
    )

"""Makes the tensor-parallel ranks of a worker, all on one host, run the same steps."""

from collections.abc import Callable
from datetime import timedelta

import torch
from torch._C._distributed_c10d import AllreduceOptions, FileStore

from ...common.errors import FatalError
from ...engine.cuda.device import Device
from ...engine.distributed.collectives import connect_gloo
from ...engine.kernels.interface import Batch
from ...engine.layers.activations import Activations
from ...engine.layers.tensor_parallel import Partition, TPRank
from ...engine.runner import LayerSchedule, ModelRunner
from ...engine.step import Chunk, ModelRunnerOutput, PromptLogprobsRequest, SchedulerOutput
from ...wire.shards_pb2 import FollowerStep

# Stands for sampling or logprobs on a follower, so that its `kv_only` is the leader's.
_ANY_LOGITS = PromptLogprobsRequest(0, (), 0)
# Pings detect a follower that is lost or stopped. One that is loading may keep the others waiting.
_LAST_RESORT = timedelta(hours=1)


def connect(path: str, partition: Partition, on_gpu: bool) -> TPRank:
    """Returns this rank's `TPRank`, once all ranks have called this with the same file `path`."""
    store, options = FileStore(path, partition.count), AllreduceOptions()
    options.asyncOp, options.timeout = False, _LAST_RESORT  # NCCL then uses the current stream
    device = Device() if on_gpu else None
    if device:
        group = device.connect(store, partition.index, partition.count, loopback=True)
    else:
        group = connect_gloo(store, partition.index, partition.count, "127.0.0.1")

    def all_reduce(tensor: torch.Tensor) -> None:
        if work := group.allreduce([tensor], options):
            work.wait()

    # NCCL connects in its first call, which a CUDA graph could not capture.
    all_reduce(torch.zeros(1, device=device.torch_device if device else "cpu"))
    return TPRank(partition, all_reduce)


class LeaderRunner(ModelRunner):
    """Rank 0's runner: it sends each step to the followers, and then runs it on `own`."""

    def __init__(self, own: ModelRunner, send: Callable[[FollowerStep], None]) -> None:
        super().__init__(own.model, own.kernels)
        self.cache, self.async_scheduling = own.cache, own.async_scheduling
        self.steps_ended = 0  # calls of `advance` and `execute` that have returned
        self._own, self._send = own, send

    def advance(self, scheduled: SchedulerOutput) -> ModelRunnerOutput:
        return self._step(scheduled, advance=True)

    def inputs(self, rows: slice) -> tuple[Activations, Batch]:
        return self._own.inputs(rows)

    def run_layers(self, rows: int, kv_only: bool) -> None:
        self._own.run_layers(rows, kv_only)

    def _execute(self, scheduled: SchedulerOutput, schedule: LayerSchedule) -> ModelRunnerOutput:
        return self._step(scheduled, advance=False)

    def _step(self, scheduled: SchedulerOutput, advance: bool) -> ModelRunnerOutput:
        try:
            self._send(_describe(scheduled, advance))
            outputs = self._own.advance(scheduled) if advance else self._own.execute(scheduled)
        except Exception as error:
            # The followers are stuck somewhere in this step, so the worker cannot go on.
            cause = str(error).partition("\n")[0]
            raise FatalError(f"a tensor-parallel step failed: {cause}") from error
        self.steps_ended += 1
        return outputs


def follow(runner: ModelRunner, step: FollowerStep) -> None:
    """Run the leader's step on a follower, which has no embeddings and so needs no token ids."""
    scheduled = SchedulerOutput(list(zip(step.copies[::2], step.copies[1::2], strict=True)))
    for chunk in step.chunks:
        logits = _ANY_LOGITS if chunk.needs_logits else None
        width = len(chunk.block_pages) // max(len(chunk.block_indices), 1)
        blocks = {
            index: chunk.block_pages[place * width : (place + 1) * width]
            for place, index in enumerate(chunk.block_indices)
        }
        tokens = [0] * chunk.tokens
        scheduled.chunks.append(
            Chunk(chunk.start, tokens, chunk.pages, None, logits, blocks=blocks)
        )
    (runner.advance if step.advance else runner.execute)(scheduled)


def _describe(scheduled: SchedulerOutput, advance: bool) -> FollowerStep:
    step = FollowerStep(
        copies=[page for copy in scheduled.copies for page in copy], advance=advance
    )
    for chunk in scheduled.chunks:
        blocks = dict(chunk.blocks)
        step.chunks.add(
            start=chunk.start,
            tokens=len(chunk.tokens),
            pages=chunk.pages,
            needs_logits=bool(chunk.sampling_metadata or chunk.prompt_logprobs),
            block_indices=blocks,
            block_pages=[page for block in blocks.values() for page in block],
        )
    return step

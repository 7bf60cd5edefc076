"""Steps over real gloo, with a thread for each rank so that a test can dictate every batch."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.checkpoints import DEEPSEEK, SHAPE, write_random
from tests.support.engines import random_tokens, sampling
from warmturn.common.settings import CommonSettings, EngineSettings
from warmturn.decode.overlap import AlwaysOverlap, MeasuredOverlap
from warmturn.engine.cpu.dispatch import CpuDispatcher, CpuSchedule
from warmturn.engine.distributed.collectives import Collectives, CommStream, GroupBroken
from warmturn.engine.distributed.lockstep import Lockstep, OverlapPolicy
from warmturn.engine.distributed.mesh import assign_experts
from warmturn.engine.distributed.timeline import Timeline
from warmturn.engine.step import (
    Chunk,
    DPMetadata,
    PromptLogprobsRequest,
    SamplingMetadata,
    SchedulerOutput,
)
from warmturn.wire.pages import pages_for
from warmturn.worker.startup.loading import load_engine

METADATA = SamplingMetadata(sampling(logprobs=SHAPE["vocab_size"]), 0, [], [])


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", **DEEPSEEK)


def runner(folder, backend="cpu"):
    exact = {"kv_cache_dtype": "float32", "compute_dtype": "float32"}
    settings = EngineSettings(backend=backend, **exact, kv_tokens=512, threads=1)
    return load_engine(CommonSettings(model=str(folder)), settings).runner


@pytest.fixture
def group():
    comms = []

    def form(folder, size, overlap_policy, present=None, backend="cpu"):
        present, store, ranks = present or range(size), dist.HashStore(), []
        for group_rank, rank in enumerate(present):
            own = runner(folder, backend)
            shards = assign_experts(own.model.spec.num_experts, size, present)
            own.load_experts(shards[rank])
            comms.append(
                CommStream(partial(Collectives, store, group_rank, len(present), "127.0.0.1"))
            )
            timeline = Timeline()
            schedule = CpuSchedule(own, comms[-1], [*shards.values()], group_rank, timeline)
            ranks.append(Lockstep(own, comms[-1], group_rank, schedule, overlap_policy(), timeline))
        return ranks

    form.comms = comms
    yield form
    for comm in comms:
        comm.abandon("the test is over")


def step(ranks, batches):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(Lockstep.execute, ranks, batches))


def prompt(count, seed=0, metadata=METADATA):
    """Returns a step of one prompt, which asks for all logprobs at every position."""
    tokens = random_tokens(count, seed)
    asked = PromptLogprobsRequest(0, tokens[1:], SHAPE["vocab_size"]) if metadata else None
    return SchedulerOutput(
        chunks=[Chunk(0, tokens, range(pages_for(count)), metadata, asked)] if count else []
    )


def logprobs(outputs):
    found = [each for result in outputs for each in result.prompt_logprobs + result.logprobs]
    rows = [np.array(each.top_values)[np.argsort(each.top_ids)] for each in found]
    return np.array(rows)


def assert_as_alone(folder, batches, outcomes):
    for scheduled, outputs in zip(batches, outcomes, strict=True):
        expected = logprobs(runner(folder).execute(scheduled))
        assert len(expected) == scheduled.work().logit_rows
        np.testing.assert_allclose(logprobs(outputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("overlap_policy", [OverlapPolicy, AlwaysOverlap])
@pytest.mark.parametrize(
    "tokens", [(1, 1), (1, 64), (0, 64), (3, 2), (5, 0, 33), (20, 1, 0, 7)], ids=str
)
def test_any_mix_of_batches_gives_the_logits_of_one_rank(
    group, tiny_model, deepseek, tokens, overlap_policy
):
    for folder in (tiny_model, deepseek):  # 5 and 15 experts
        ranks = group(folder, len(tokens), overlap_policy)
        batches = [prompt(count, seed) for seed, count in enumerate(tokens)]
        assert_as_alone(folder, batches, step(ranks, batches))
        assert {rank.split for rank in ranks} == {overlap_policy is AlwaysOverlap}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("present", [[1, 3], [2]], ids=str)
def test_survivors_compute_with_the_experts_that_they_took_over(group, deepseek, backend, present):
    ranks = group(deepseek, 4, AlwaysOverlap, present, backend)
    batches = [prompt(9, seed) for seed in present]
    assert_as_alone(deepseek, batches, step(ranks, batches))


def test_a_micro_batch_reads_the_prefix_that_the_other_writes_in_the_same_step(group, deepseek):
    first, branch = random_tokens(48, 1), random_tokens(8, 2)
    # The split falls inside the first sequence, and the second shares two of its pages.
    scheduled = SchedulerOutput(
        chunks=[Chunk(0, first, [0, 1, 2], METADATA), Chunk(32, branch, [0, 1, 3], METADATA)]
    )
    split, _ = step(group(deepseek, 2, AlwaysOverlap), [scheduled, prompt(3)])
    assert_as_alone(deepseek, [scheduled], [split])
    # Neither the split nor the rank that a token runs on changes a bit.
    _, whole = step(group(deepseek, 2, OverlapPolicy), [prompt(11), scheduled])
    assert np.array_equal(logprobs(split), logprobs(whole))


@pytest.mark.parametrize("other", [prompt(5), prompt(5, metadata=None), SchedulerOutput()])
def test_a_rank_that_wants_only_kv_keeps_step(group, deepseek, other):
    ranks, tokens = group(deepseek, 2, AlwaysOverlap), random_tokens(21, 0)
    step(ranks, [prompt(20, metadata=None), other])
    last, _ = step(
        ranks,
        [SchedulerOutput(chunks=[Chunk(20, tokens[20:], [0, 1], METADATA)]), SchedulerOutput()],
    )
    expected = logprobs(runner(deepseek).execute(prompt(21)))[-1:]
    np.testing.assert_allclose(logprobs(last), expected, atol=1e-4, rtol=0)


def test_auto_decides_alike_on_ranks_that_measure_differently(group, tiny_model):
    ranks, chance, seen = group(tiny_model, 3, MeasuredOverlap), random.Random(0), set()
    for _ in range(60):
        step(ranks, [prompt(chance.choice([0, 8, 9]), metadata=None) for _ in ranks])
        assert len({rank.split for rank in ranks}) == 1
        seen.add(ranks[0].split)
    assert seen == {False, True}


def test_each_micro_batch_computes_while_the_other_communicates(group, deepseek):
    ranks, events = group(deepseek, 2, AlwaysOverlap), []
    comm, timeline = group.comms[0], ranks[0]._timeline
    start, wait, span = comm.start, comm.wait, timeline.span
    comm.start = lambda job: events.append(("start", done := start(job))) or done
    comm.wait = lambda done: events.append(("wait", done)) or wait(done)

    def noted(kind, name, layer=-1, micro_batch=""):
        events.extend([(name, micro_batch)] if kind == "compute" else [])
        return span(kind, name, layer, micro_batch)

    timeline.span = noted
    step(ranks, [prompt(8), prompt(8)])
    hidden = [
        [" ".join(e) for e in events[index : events.index(("wait", done))] if e[1] in ("a", "b")]
        for index, (kind, done) in enumerate(events)
        if kind == "start"
    ]
    layer = [["attention b"], ["experts a", "shared experts a"]]
    layer += [["shared experts a", "experts b", "shared experts b"]]
    assert hidden[1:] == [*layer, ["shared experts b", "attention a"], *layer, ["shared experts b"]]


def test_ranks_learn_what_the_others_are_prefilling_and_decoding(group, tiny_model):
    ranks = group(tiny_model, 3, OverlapPolicy)
    step(ranks, [prompt(1), prompt(30, metadata=None), SchedulerOutput()])
    assert [rank.dp_metadata for rank in ranks] == [
        DPMetadata(False, 1),
        DPMetadata(True, 0),
        DPMetadata(True, 1),
    ]
    assert {rank.work.tokens for rank in ranks} == {31}


def test_a_token_goes_to_a_rank_once_and_only_if_it_has_an_expert_there():
    topk_ids = torch.tensor([[2, 3, 4], [0, 1, 2], [0, 4, 5], [1, 0, 1]], dtype=torch.int32)
    normed = torch.arange(4.0)[:, None]
    x, sent = SimpleNamespace(normed=normed, topk_ids=topk_ids, topk_weights=torch.ones(4, 3)), {}
    comm = SimpleNamespace(
        post=lambda call, tag, rows: call is Collectives.send and sent.update(rows)
    )
    dispatcher = CpuDispatcher(comm, [0, 0, 1, 1, 2, 2], group_rank=0, size=3, index=0)
    dispatcher.expect(x, 4)
    dispatcher.dispatch(x)
    assert {rank: rows[1:, 0].tolist() for rank, rows in sent.items()} == {
        1: [0, 1],
        2: [0, 2],
    }


def test_a_rank_that_leaves_fails_the_others_step(group, tiny_model):
    ranks = group(tiny_model, 2, AlwaysOverlap)
    step(ranks, [SchedulerOutput(), SchedulerOutput()])
    group.comms[1].abandon("it is leaving")
    with pytest.raises(GroupBroken):
        ranks[0].execute(prompt(4))


@pytest.mark.parametrize("seed", range(20))
def test_every_expert_has_one_owner_and_no_rank_gives_up_its_own(seed):
    chance = random.Random(seed)
    size = chance.randint(1, 9)
    experts = chance.randint(size, 40)
    present = sorted(chance.sample(range(size), chance.randint(1, size)))
    shards, whole = (
        assign_experts(experts, size, present),
        assign_experts(experts, size, range(size)),
    )
    loaded = [[expert for shard in shards[rank] for expert in shard] for rank in present]
    assert sorted(expert for own in loaded for expert in own) == list(range(experts))
    assert max(map(len, loaded)) - min(map(len, loaded)) <= 1
    assert all(shards[rank][:1] == whole[rank] for rank in present)

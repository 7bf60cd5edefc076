"""The KV cache of a recurrent model, over a fake model that notices any wrong or missing state."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.test_scheduler import Rig, expected_output, quick, stopped_clock
from tests.engine.test_windows import run_random_events
from tests.support.engines import LocalEngine, random_tokens
from warmturn.engine.cache_groups import SEQUENCE_BLOCKS
from warmturn.engine.kv_cache.manager import UNWANTED
from warmturn.engine.kv_cache.recurrent import RecurrentKVCacheManager
from warmturn.engine.runner import write_state_tables
from warmturn.engine.scheduler.request import Request, RequestStatus
from warmturn.engine.step import Chunk
from warmturn.router.routing.prefix_index import ClusterPrefixIndex, WorkerPrefixes
from warmturn.wire import worker_pb2 as pb
from warmturn.wire.pages import PAGE_TOKENS

__all__ = ["stopped_clock"]


class RecurrentRig(Rig):
    """Each page of a block holds the page's place in it, and the state after each token."""

    def __init__(self, kv_tokens, width=3, budget=64, caching=True, **settings):
        self.width, pages = width, kv_tokens // PAGE_TOKENS + SEQUENCE_BLOCKS * width + 1
        kv_cache = RecurrentKVCacheManager(width, pages, caching, lambda: None)
        super().__init__(pages, budget, kv_cache=kv_cache, **settings)

    def launch(self):
        scheduled = super().launch()
        if scheduled.chunks:
            chunks = self.in_flight[-1].chunks
            chunks[:] = [replace(chunk, blocks=dict(chunk.blocks)) for chunk in chunks]
        return scheduled

    def advance(self, scheduled):
        outputs = super().advance(scheduled)
        for chunk in (chunk for chunk in scheduled.chunks if chunk.tokens):
            kv = self.read(chunk.pages, chunk.start + len(chunk.tokens))
            assert (len(kv) - 1) // PAGE_TOKENS in chunk.blocks
            for position in range(max(chunk.start - 1, 0), len(kv)):
                index, slot = divmod(position, PAGE_TOKENS)
                is_read = position < chunk.start
                for place, page in enumerate(chunk.blocks[index] if is_read else ()):
                    logged = kv[index * PAGE_TOKENS : position + 1]
                    assert self.memory[page][: slot + 1] == [(place, each) for each in logged]
                for place, page in enumerate(chunk.blocks.get(index, ())):
                    self.memory[page][slot] = place, kv[position]
        return outputs

    def pull(self, request, source=None, fails=False):
        """From another rig's cache, which by default has just computed the prompt."""
        wanted = request.tokens[: request.num_reusable]
        if source is None:
            source = RecurrentRig(len(wanted) + 1024, self.width)
            source.turn(wanted, None, [len(request.prompt), *request.resume_points])
        hit, start = source.kv_cache.match(Request(wanted, b""), len(wanted)), request.num_computed
        with source.kv_cache.export_pages(hit, start, hit.tokens) as offer:
            targets = self.kv_cache.import_pages(request.kv, start, hit.tokens, offer)
            pairs = [pair for pair in zip(offer.pages, targets, strict=True) if pair[1] != UNWANTED]
            for page, target in pairs:
                self.memory[target] = [None] * PAGE_TOKENS if fails else list(source.memory[page])
        self.scheduler.resume(request, start if fails else max(start, hit.tokens))
        return len(pairs)

    def turn(self, prompt, max_tokens=4, resume_points=(), **settings):
        request = self.add(list(prompt), max_tokens, **settings)
        request.resume_points += resume_points
        self.drain()
        assert request.generated == expected_output(prompt, max_tokens or 0)
        return request

    def fill(self):
        """Leaves hardly a page free, as on any worker that has run for a while."""
        for seed in range(-self.kv_cache.capacity // 64 - 1, 0):
            self.turn(random_tokens(64, f"filler {seed}"), None)

    def blocks(self):
        return len(self.kv_cache._pool._attached)

    def known(self, tokens):
        return self.kv_cache.match(Request(list(tokens), b""), len(tokens)).tokens


@pytest.mark.parametrize("mode", ["plain", "async", "lookahead"])
@pytest.mark.parametrize("seed", range(25))
def test_no_wrong_state_and_no_leak_under_random_events(seed, mode):
    chance = random.Random(seed)
    budget, width = chance.choice([7, 16, 64]), chance.choice([1, 3, 11])
    lookahead = {"draft_chance": 0.3, "costs": quick(budget)} if mode == "lookahead" else {}
    kv_tokens, caching = chance.choice([448, 640, 4096]), seed % 5 > 0
    rig = RecurrentRig(kv_tokens, width, budget, caching, **lookahead)
    run_random_events(rig, RecurrentRig(1024, width), chance, mode, caching)


def test_the_longest_sequence_fits_after_a_hit_and_a_failed_pull():
    rig = RecurrentRig(640, 11)
    prompt = random_tokens(620, 0)
    rig.turn(prompt[:101], None)
    request = rig.add(prompt, 20, remote=True)
    rig.step()
    rig.pull(request, fails=True)
    rig.drain()
    assert (request.cached_tokens, request.generated) == (101, expected_output(prompt, 20))
    assert rig.scheduler.preemptions == 0


def test_a_decoding_request_keeps_two_blocks_and_is_never_preempted_for_another():
    rig = RecurrentRig(16 * (4 * 2 * 11 + 4 * 8 - 34), 11)
    requests = [rig.add(random_tokens(16, seed), 100) for seed in range(4)]
    rig.step()
    assert all(request.status is RequestStatus.RUNNING for request in requests)
    rig.drain()
    assert rig.scheduler.preemptions == 0


def test_while_the_pool_has_room_a_branch_anywhere_recomputes_under_2048_known_tokens():
    rig = RecurrentRig(32768, 11, budget=512)
    first = rig.turn(random_tokens(4000, 0), 300)
    assert rig.blocks() < 10
    cuts = [2047, 2048, 3000, 4095, 4100, 4299]
    assert [rig.known(first.tokens[:cut]) for cut in cuts] == [2047, 2048, 2048, 4095, 4096, 4299]


def test_a_pull_brings_the_checkpoints_and_the_prompts_end():
    rig = RecurrentRig(16384, 11, budget=512)
    prompt = rig.turn(random_tokens(4 * 1024 + 20, 0), remote=True).prompt
    assert rig.scheduler.tokens_computed == 4
    assert [rig.known(prompt[:cut]) for cut in (3000, 4110)] == [2048, 4110]


def test_a_full_pool_pulls_no_checkpoint():
    rig = RecurrentRig(4096, 11, budget=512)
    rig.fill()
    request = rig.add(random_tokens(2601, 0), remote=True)
    rig.step()
    assert rig.pull(request) == 163 + 11


@pytest.mark.parametrize("kept", [1200, 600, 593])
def test_a_full_pool_keeps_a_turns_end_and_its_prompts(kept):
    """They are where a turn resumes after a reply, and after a dropped thought."""
    rig = RecurrentRig(4096, 11)
    rig.fill()
    first = rig.turn(random_tokens(600, 0), 601)
    rig.turn(random_tokens(200, 1))
    assert rig.turn([*first.tokens[:kept], 7, 7]).cached_tokens == kept


@pytest.mark.parametrize(("overrun", "is_full"), [(1, True), (16, True), (64, False)])
def test_the_place_of_a_stop_string_is_kept(overrun, is_full):
    rig = RecurrentRig(4096, 11)
    if is_full:
        rig.fill()
    first = rig.add(random_tokens(100, 0), 1000)
    while len(first.tokens) < 300 + overrun:
        rig.step()
    rig.kv_cache.expect_resume(first.kv, 300)
    rig.scheduler.close(first)
    rig.turn(random_tokens(200, 1))
    assert rig.turn([*first.tokens[:300], 7, 7]).cached_tokens == 300


@pytest.mark.parametrize(("points", "cached"), [([320], [0, 320, 320]), ([], [0, 0, 320])])
def test_a_system_prompt_stays_at_once_if_named_and_else_from_its_second_time(points, cached):
    rig, system = RecurrentRig(4096, 11), random_tokens(325, 0)
    rig.fill()
    turns = [rig.turn(system + random_tokens(300, seed), 4, points) for seed in (1, 2, 3)]
    assert [turn.cached_tokens for turn in turns] == cached


def test_prompts_that_arrive_together_compute_their_common_start_at_most_twice():
    rig, system = RecurrentRig(8192, 3, budget=50), random_tokens(325, 0)
    requests = [rig.add(system + random_tokens(100, seed)) for seed in range(1, 6)]
    rig.drain()
    assert all(request.cached_tokens >= 320 for request in requests[2:])


@pytest.mark.parametrize("drops_thoughts", [False, True])
def test_a_conversations_old_blocks_push_out_no_other_conversation(drops_thoughts):
    rig = RecurrentRig(4096, 11)
    rig.fill()
    idle, tokens = rig.turn(random_tokens(300, 0)), []
    for seed in range(1, 25):
        turn = rig.turn(tokens + random_tokens(40, seed), 20)
        assert turn.cached_tokens >= len(tokens) - 1
        tokens = turn.prompt[:-2] if drops_thoughts else turn.tokens
    assert rig.known(idle.tokens) == 303


def test_the_start_of_a_longer_sequence_is_warm_the_second_time_that_it_is_sent():
    rig = RecurrentRig(8192, 11)
    prompt = rig.turn(random_tokens(1900, 0)).prompt[:1500]
    assert [rig.turn(prompt, 1).cached_tokens for _ in range(3)] == [0, 1488, 1488]


def test_a_pin_can_be_handed_over_after_a_side_request_has_extended_it():
    rig = RecurrentRig(4096, 11)
    main = rig.turn(random_tokens(300, 0), 400)
    pin = rig.kv_cache.pin(rig.kv_cache.match(main, 699), 4096)
    side = rig.add(main.tokens + random_tokens(50, 1), None)
    rig.step()
    rig.scheduler.close(side)
    assert rig.known(rig.kv_cache.tokens_of(pin)) == 699


def test_a_side_request_leaves_its_conversation_warm():
    rig = RecurrentRig(4096, 11)
    rig.fill()
    main = rig.turn(random_tokens(300, 0), 50)
    rig.turn(main.tokens + random_tokens(200, 1), 100)
    assert rig.turn(main.tokens + random_tokens(20, 2)).cached_tokens >= 349


def test_a_pin_keeps_its_resume_points_through_a_flood():
    rig = RecurrentRig(2048, 3)
    first = rig.turn(random_tokens(500, 0), 100, [160])
    pin = rig.kv_cache.pin(rig.kv_cache.match(first, 599), 2048)
    for seed in range(1, 40):
        other = rig.add(random_tokens(64, seed), None)
        rig.step()
        rig.scheduler.close(other)
    assert [rig.known(first.tokens[:cut]) for cut in (599, 497, 170)] == [599, 497, 160]
    rig.kv_cache.unpin(pin)
    assert rig.kv_cache.pin(rig.kv_cache.match(first, 599), 600).is_empty


def test_the_second_half_of_a_cut_chunk_has_a_block_to_start_from():
    chunks = [Chunk(16, [0] * 60, [], blocks={0: [7], 4: [8]})]
    pages, rows = np.zeros((9, 1), np.int32), np.zeros((2, 60), np.int32)
    assert write_state_tables(chunks, range(9, 10), pages, rows) == 3
    own, previous = ([pages[n, 0] if n >= 0 else None for n in row] for row in rows)
    assert own == [None] * 16 + [9] * 16 + [None] * 16 + [8] * 12
    assert (previous[0], previous[30], previous[32], previous[48]) == (7, 9, 9, 8)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_no_kernel_reads_what_a_page_held_before(recurrent_model, backend):
    """State is fp32, so read as 16-bit KV some of it is NaN."""
    prompt, settings = random_tokens(203, 0), {"backend": backend, "max_num_batched_tokens": 48}
    (expected,) = LocalEngine(recurrent_model, **settings).run([prompt], max_tokens=40)
    engine = LocalEngine(recurrent_model, **settings)
    engine.engine.runner.cache[:] = float("nan")
    assert engine.run([prompt], max_tokens=40)[0].generated == expected.generated


def test_a_step_can_be_run_again(recurrent_model):
    """As after a lost expert-parallel rank."""
    prompt, settings = random_tokens(203, 0), {"max_num_batched_tokens": 48}
    (expected,) = LocalEngine(recurrent_model, **settings).run([prompt], max_tokens=40)
    engine = LocalEngine(recurrent_model, **settings)
    advance = engine.engine.runner.advance
    engine.engine.runner.advance = lambda step: [advance(step), advance(step)][1]
    assert engine.run([prompt], max_tokens=40)[0].generated == expected.generated


def test_a_router_expects_a_hit_only_where_there_is_state():
    rig, chance = RecurrentRig(2048, 3), random.Random(0)
    worker, report = WorkerPrefixes(ClusterPrefixIndex()), {"costs": {"state_tokens": 48}}
    with rig.kv_cache.subscribe() as changes:
        for seed in range(40):
            base = chance.choice(rig.requests).tokens if seed else []
            rig.turn(
                base[: chance.randint(0, 500)] + random_tokens(90, seed), chance.randint(1, 90)
            )
            added = [page for page, is_present in changes.items() if is_present]
            worker.apply(pb.Update(report=report, added=added, removed=changes.keys() - added))
            changes.clear()
            for request in rig.requests:
                ((_, pages),) = worker.index.match(request.page_hashes, worker.bit)
                known = rig.known(request.tokens)
                assert pages >= known // PAGE_TOKENS
                # State in a page counts for its parent too, whatever tokens follow that.
                assert pages == known // PAGE_TOKENS or any(
                    other.page_hashes[pages : pages + 1] == request.page_hashes[pages : pages + 1]
                    and rig.known(other.tokens[: (pages + 1) * PAGE_TOKENS]) > pages * PAGE_TOKENS
                    for other in rig.requests
                )

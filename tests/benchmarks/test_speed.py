"""The arithmetic of `make benchmark`, and its parts against a scripted server."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.speed import cliffs, parts
from benchmarks.speed.demands import Demands
from benchmarks.speed.plots import drawings
from benchmarks.speed.results import Figure, Origin, Results, Sweep
from benchmarks.speed.streams import Stream, longest_gap, steady_rate
from benchmarks.speed.tables import markdown
from tests.bench.scripted_server import ScriptedServer, usage
from warmturn.bench.errors import BenchError
from warmturn.common.settings import DEFAULT_MODEL
from warmturn.engine.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec, MoESpec, RopeSpec

ORIGIN = Origin(
    model=DEFAULT_MODEL, weights="16-bit", note="", command="", peer_command="", date=""
)
HARDWARE = {"cpu": "Z80", "cores": 2, "memory_gib": 1}
# A layer has 192 weights in attention and 384 after it, the head has 8,000, and a token's KV is 16.
LAYER = LayerSpec(AttentionSpec(2, 1, 4, 1.0), MLPSpec(16))
DENSE = ModelSpec(1000, 8, (LAYER, LAYER), 1e-5, RopeSpec((), 1.0, 4096), True)


def stream(times, each=1, generated=None):
    return Stream(0, times, [each] * len(times), generated or each * len(times))


def test_decode_is_timed_only_while_every_stream_generates():
    early, late = stream([0, 5, 10, 11, 12, 13, 14]), stream([10, 11, 12, 13, 14, 14.1, 14.2])
    assert steady_rate([early, late]) == pytest.approx(2)
    assert steady_rate([stream([0, 1, 2]), stream([3, 4, 5])]) is None


def test_chunks_count_for_the_tokens_in_them():
    assert steady_rate([stream([0, 4, 8, 12], each=4), stream([1, 3, 5, 7, 9], each=2)]) == 2
    assert steady_rate([stream([0, 1, 2, 3], generated=8)]) == 2
    heard = Stream()
    heard.hear(b'{"choices": [{"text": "a b", "token_ids": [1, 2]}]}', 0)
    heard.hear(b'{"choices": [{"text": ""}]}', 1)
    heard.hear(b'{"choices": [{"text": "", "finish_reason": "length"}]}', 2)
    assert heard.counts == [2, 1]


def test_a_gap_counts_if_it_overlaps_the_prompt():
    assert longest_gap([0, 9, 10, 11, 16, 30], 9.5, 12) == 5


def test_what_a_step_must_read_and_compute():
    dense = Demands(DENSE, 2, 2)
    assert dense.decode(4, 100).bytes == 2 * (2 * 576 + 8000) / 4 + 100 * 16 * 2
    assert dense.decode(4, 100).flops == 2 * (2 * 576 + 8000) + 2 * 100 * 4 * 8
    assert dense.prefill(99).flops == pytest.approx(2 * 576 + 50 * 32 + 2 * 64 + 2 * 8000 / 99)
    windowed = LAYER._replace(attention=replace(LAYER.attention, window=20))
    hybrid = Demands(replace(DENSE, layers=(windowed, LAYER)), 2, 2)
    assert hybrid.decode(4, 100) == dense.decode(4, 60)
    moe = LAYER._replace(mlp=MoESpec(4, 2, 16, None))
    sparse = Demands(replace(DENSE, layers=(moe, moe)), 1, 2)
    for streams, experts in ((1, 2), (2, 3), (64, 4)):
        weights = 2 * (192 + 32 + experts * 384) + 8000
        assert sparse.decode(streams, 0).bytes * streams == pytest.approx(weights)


def test_a_cliff_survives_remeasuring_and_noise_does_not():
    visits = Counter()

    def step(x):
        visits[x] += 1
        return x * (2 if x == 8 or (x == 3 and visits[x] < 4) else 1)

    by = cliffs.excesses(cliffs.least_times([1, 2, 3, 4, 5, 8, 12], step, 2))
    assert {x: ratio for x, ratio in by.items() if ratio > 1} == {8: 2}


def test_runs_merge_and_ratios_are_taken_round_by_round(tmp_path):
    def figure(work, unit, ours, theirs, **rest):
        return Figure(origin=ORIGIN, work=work, unit=unit, ours=ours, theirs=theirs, **rest)

    path, limits = tmp_path / "results.json", {"bytes_per_second": [20, 40, 60]}
    limits |= {"flops_per_second": [10, 20, 30], "flops_per_token": 1}
    for measured in (
        figure("Decode, 32 at once", "tokens/s", [1], [1]),
        figure("Longest gap", "ms", [10], [40]),
        figure(
            "Decode, 32 at once", "tokens/s", [1, 2, 3], [1, 0.5, 2], bytes_per_token=8, **limits
        ),
        Sweep(origin=ORIGIN, work="context 512", axis="streams", milliseconds={1: 1, 2: 3, 3: 3}),
    ):
        results = Results.continued(path, HARDWARE)
        results.merge(measured)
        results.write(path)
    text = markdown(results := Results.read(path))
    assert text.count("Decode") == 1
    assert "| 2.0 (1.0 to 3.0) | 1.0 | 1.50 (1.00 to 4.00) | 2.5, **missed** | 40% | 10% |" in text
    assert "| 4.00 (4.00 to 4.00) | 5, **missed** |" in text
    assert "| 1.50 at 2 | 2 |" in text
    assert len([ElementTree.fromstring(drawing) for _, drawing in drawings(results)]) == 2
    with pytest.raises(BenchError, match="other hardware"):
        Results.continued(path, HARDWARE | {"cores": 4})


@pytest.fixture
def servers():
    with closing(ScriptedServer()) as ours, closing(ScriptedServer()) as peer:
        rig = parts.Rig(ORIGIN, 2, Demands(DENSE, 2, 2), lambda: (1, 1), None, peer.url)
        yield replace(rig, serve=lambda *flags: ours.url), ours, peer


def answering(cached=0, missing=0):
    async def script(exchange):
        count = exchange.body["max_tokens"] - missing
        await exchange.send(*[{"choices": [{"text": "a"}]}] * count, usage(0, count, cached))

    return script


def test_both_sides_get_the_same_requests_and_take_turns_to_go_first(servers):
    rig, ours, peer = servers
    ours.script = peer.script = answering()
    [figure] = parts.prefill(rig, 512)
    bodies = [exchange.body for exchange in ours.exchanges]
    assert bodies == [exchange.body for exchange in peer.exchanges]
    assert len({tuple(body["prompt"]) for body in bodies}) == len(figure.arithmetic_shares) == 2
    pairs = zip(ours.exchanges, peer.exchanges, strict=True)
    assert [own.arrived < other.arrived for own, other in pairs] == [True, False]


@pytest.mark.parametrize(
    ("script", "message"),
    [(answering(cached=100), "cached 100 tokens"), (answering(missing=1), "reports 0 tokens")],
)
def test_a_side_that_does_less_work_gives_no_figure(servers, script, message):
    rig, ours, peer = servers
    ours.script, peer.script = answering(), script
    with pytest.raises(BenchError, match=message):
        list(parts.prefill(rig, 512))

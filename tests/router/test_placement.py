from types import SimpleNamespace

import pytest

from tests.support.engines import random_tokens, sampling
from warmturn.router.placement import Placer
from warmturn.wire import worker_pb2 as pb


class FakeLink:
    def __init__(self, name, max_model_len=4096, weights="a"):
        self.ready = True
        self.report = pb.Report(
            id=name,
            max_model_len=max_model_len,
            kv=pb.KvUsage(total=4096),
            format=pb.KvFormat(weights=weights),
        )


def placer(prefill, decode, routing="ppd"):
    return Placer(SimpleNamespace(prefill=prefill, ready_decoders=lambda: decode), routing)


def place(placer, prompt, later_turn=False, release=True, salt=""):
    start = pb.Start(prompt=prompt, sampling=sampling(), choices=1, cache_salt=salt)
    placement = placer.place(start, later_turn)
    if release:
        placement.release()
    return placement


@pytest.mark.parametrize(
    ("routing", "remote"),
    [("ppd", [True, False, True]), ("pd", [True, True, True]), ("local", [True, False, False])],
)
def test_a_first_turn_a_short_append_and_a_long_one(routing, remote):
    chooser, history = placer([FakeLink("p")], [FakeLink("d")], routing), random_tokens(900, 0)
    turns = [place(chooser, history[:end], later_turn=end > 100) for end in (100, 120, 900)]
    assert [turn.prefill is not None for turn in turns] == remote


def test_conversations_spread_out_and_then_stay_where_their_history_is():
    chooser = placer([FakeLink("p1"), FakeLink("p2")], [FakeLink("d1"), FakeLink("d2")])
    prompts = [random_tokens(200, seed) for seed in range(4)]
    first = [place(chooser, prompt, release=False) for prompt in prompts]
    assert [p.decode.report.id for p in first] == ["d1", "d2", "d1", "d2"]
    assert [p.prefill.report.id for p in first] == ["p1", "p2", "p1", "p2"]
    for placement in first:
        placement.release()
    for index in (3, 1, 0, 2):
        assert place(chooser, [*prompts[index], 5]).decode is first[index].decode


def test_a_popular_prefix_does_not_pile_onto_one_worker():
    chooser, system = placer([], [FakeLink("d1"), FakeLink("d2")]), random_tokens(200, 0)
    chosen = {place(chooser, [*system, user], release=False).decode.report.id for user in range(8)}
    assert chosen == {"d1", "d2"}


def test_a_reply_counts_as_history_but_not_after_a_restart_or_under_another_salt():
    decode = FakeLink("d")
    chooser, tokens = placer([FakeLink("p")], [decode]), random_tokens(300, 0)
    place(chooser, tokens[:20]).remember(tokens[:280])
    assert place(chooser, tokens).prefill is None
    assert place(chooser, tokens, salt="other").prefill is not None
    decode.report.id = "restarted"
    assert place(chooser, tokens).prefill is not None


def test_workers_that_cannot_take_the_prompt_are_passed_over():
    down, good, roomy = FakeLink("down"), FakeLink("good"), FakeLink("roomy")
    down.ready = False
    prefill = [down, FakeLink("short", max_model_len=50), FakeLink("other", weights="b"), good]
    placement = place(placer(prefill, [FakeLink("small", 100), roomy]), random_tokens(100, 0))
    assert (placement.prefill, placement.decode) == (good, roomy)

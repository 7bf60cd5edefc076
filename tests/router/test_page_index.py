"""The index of all workers' pages, against plain sets."""

import gc
import random
import time

from warmturn.router.page_index import CacheView, PageIndex
from warmturn.wire import worker_pb2 as pb
from warmturn.wire.pages import extend_chain


def chain_of(*pages):
    return extend_chain([b"root"], [token for page in pages for token in [page] * 16])


def held(view, chain, among=0):
    found = view.index.held(chain, view.bit | among)
    return max(pages for workers, pages in found if workers & view.bit)


def test_it_follows_reports_expectations_and_workers_that_come_and_go():
    draw, index = random.Random(0), PageIndex()
    chains = [chain_of(*draw.choices([1, 2], k=draw.randrange(1, 9))) for _ in range(12)]
    workers = [(CacheView(index), set(), []) for _ in range(5)]
    for _ in range(1000):
        view, reported, expected = workers[place := draw.randrange(5)]
        chain = draw.choice(chains)
        cut, action = draw.randrange(1, len(chain)), draw.random()
        if action < 0.3:
            reported.update(chain[1 : cut + 1])
            view.apply(pb.Update(added=chain[1 : cut + 1]))
        elif action < 0.6:  # a page goes with all that follow it
            gone = {page for other in chains if chain[cut] in other for page in other[cut:]}
            reported -= gone
            view.apply(pb.Update(removed=gone))
        elif action < 0.8:
            expected.append(view.expect(chain))
        elif action < 0.95 and expected:
            view.withdraw(expected.pop(0))
        else:
            view.close()
            workers[place] = CacheView(index), set(), []
        expected[:] = [one for one in expected if not reported.issuperset(one.chain[1:])]
        for view, reported, expected in workers:
            pages = reported.union(*(one.chain[1:] for one in expected))
            assert held(view, chain, among=0b11111) == len(pages.intersection(chain))
    for view, _, _ in workers:
        view.close()
    assert not any(index._holders)
    assert not index._expected


def test_a_computed_sequence_that_is_never_reported_is_forgotten(monkeypatch):
    view, done, queued = CacheView(PageIndex()), chain_of(1, 1), chain_of(2, 2)
    view.expect(done).computed()
    view.expect(queued)
    now = time.monotonic()
    for seconds, pages in [(1, 2), (3, 0)]:
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: now + seconds)
        view.apply(pb.Update())
        assert (held(view, done), held(view, queued)) == (pages, 2)


def test_the_garbage_collector_has_no_pages_to_walk_over():
    view = CacheView(PageIndex())
    view.apply(pb.Update(added=chain_of(*range(500))[1:]))
    assert not any(map(gc.is_tracked, [view._reported, *view.index._holders]))

"""Chooses the decode worker for a prompt, and whether a prefill worker computes it."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..wire import worker_pb2 as pb
from ..wire.pages import PAGE_TOKENS, extend_chain, format_difference, root_hash
from ..wire.settings import Routing
from .cluster import Cluster
from .link import Link

log = logging.getLogger(__name__)

# Joining one more stream is taken to cost as much as computing this many prompt tokens.
_TOKENS_PER_STREAM = 64
# Chains are seeded alike for every worker: these hashes never leave the router.
_ANY_FORMAT = pb.KvFormat()


class _Ledger:
    """What this router has sent to one worker. It is a guess: workers prove reuse themselves."""

    def __init__(self, report: pb.Report) -> None:
        self.worker_id = report.id
        self.load = 0  # in tokens
        self.last_turn = 0
        self._capacity = report.kv.total // PAGE_TOKENS
        self._pages: OrderedDict[bytes, None] = OrderedDict()  # least recently used first

    def held(self, chain: Sequence[bytes]) -> int:
        missing = (index for index, page in enumerate(chain[1:]) if page not in self._pages)
        return next(missing, len(chain) - 1) * PAGE_TOKENS

    def remember(self, chain: Sequence[bytes]) -> None:
        for page in reversed(chain[1:]):
            self._pages[page] = None
            self._pages.move_to_end(page)
        while len(self._pages) > self._capacity:
            self._pages.popitem(last=False)


@dataclass
class Placement:
    """Where one prompt runs. It counts as load on its workers until it is released."""

    decode: Link
    prefill: Link | None
    _chain: list[bytes]
    _ledger: _Ledger
    _prompt_load: tuple[_Ledger, int] | None
    _stream_load: int

    def prompt_computed(self) -> None:
        if self._prompt_load is not None:
            ledger, tokens = self._prompt_load
            ledger.load -= tokens
            self._prompt_load = None

    def remember(self, tokens: Sequence[int]) -> None:
        """Note a finished turn: the prompt and what followed it."""
        self._ledger.remember(extend_chain(list(self._chain), tokens))

    def release(self) -> None:
        self.prompt_computed()
        self._ledger.load -= self._stream_load
        self._stream_load = 0


class Placer:
    def __init__(self, cluster: Cluster, routing: Routing) -> None:
        self._cluster, self._routing = cluster, routing
        self._ledgers: dict[Link, _Ledger] = {}
        self._turn = 0

    def place(self, start: pb.Start, follows_a_reply: bool) -> Placement:
        """The request must fit some ready decode worker."""
        prompt = list(start.prompt)
        chain = extend_chain([root_hash(_ANY_FORMAT, start.cache_salt)], prompt)
        longest = len(prompt) + start.sampling.max_tokens
        fitting = [d for d in self._cluster.ready_decoders() if d.report.max_model_len >= longest]
        decode = self._cheapest(fitting, chain)
        ledger = self._ledger(decode)

        prefill = None
        remote = self._wants_prefill(ledger.held(chain), len(prompt), follows_a_reply)
        if remote and not start.sampling.prompt_logprobs:
            partners = [p for p in self._cluster.prefill if _can_serve(p, decode, len(prompt))]
            prefill = self._cheapest(partners, chain) if partners else None

        computing = self._ledger(prefill or decode)
        prompt_load, stream_load = (
            len(prompt) - computing.held(chain),
            start.choices * _TOKENS_PER_STREAM,
        )
        computing.load += prompt_load
        ledger.load += stream_load
        self._turn += 1
        for used in {ledger, computing}:
            used.remember(chain)
            used.last_turn = self._turn
        return Placement(decode, prefill, chain, ledger, (computing, prompt_load), stream_load)

    def _wants_prefill(self, held: int, prompt: int, follows_a_reply: bool) -> bool:
        if self._routing == "pd":
            return True
        if self._routing == "local":
            return not follows_a_reply
        # An append no longer than the history that it extends stays with that history.
        return 2 * held < prompt

    def _cheapest(self, links: list[Link], chain: list[bytes]) -> Link:
        def cost(link: Link) -> tuple[int, int]:
            ledger = self._ledger(link)
            return ledger.load - ledger.held(chain), ledger.last_turn

        return min(links, key=cost)

    def _ledger(self, link: Link) -> _Ledger:
        if link not in self._ledgers or self._ledgers[link].worker_id != link.report.id:
            self._ledgers[link] = _Ledger(link.report)
        return self._ledgers[link]


def _can_serve(prefill: Link, decode: Link, prompt: int) -> bool:
    if not prefill.ready or prefill.report.max_model_len < prompt - 1:
        return False
    if prefill.report.format == decode.report.format:
        return True
    difference = format_difference(prefill.report.format, decode.report.format)
    _warn_once(f"{prefill.report.id} and {decode.report.id} are not paired: {difference}")
    return False


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)

"""Decides what each step computes. It has no tensors and no threads.

A step is `plan`, execute, `update`. While it executes, requests may be added, resumed and closed.
"""

from collections import deque
from collections.abc import Callable

from ..wire.pages import PAGE_TOKENS, pages_for
from .page_pool import PagePool
from .prefix_index import Match
from .request import Event, Failed, Progress, Request, Reserved, Revoked, State
from .step import Chunk, Draw, Plan, Result, Targets


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_tokens: int,
        max_sequences: int,
        notify: Callable[[Request, Event], None],
    ) -> None:
        """`notify` is called once `plan` or `update` has left everything consistent."""
        self.pool = pool
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first, reservations included
        self.tokens_computed = 0
        self.preemptions = 0
        self._max_tokens = max_tokens
        self._max_sequences = max_sequences
        self._notify = notify
        self._events: list[tuple[Request, Event]] = []
        self._plan = Plan()
        self._stepping: dict[Request, Chunk] = {}

    def add(self, request: Request) -> None:
        """The request must fit in the pool at its longest."""
        self.waiting.append(request)

    def resume(self, request: Request, computed: int) -> None:
        """End a reservation, whose first `computed` tokens are now in its pages."""
        request.state, request.computed = State.RUNNING, computed
        self._publish(request)

    def close(self, request: Request) -> None:
        """End a request, finished or not. What it computed stays cached."""
        if request.state is State.WAITING:
            self.waiting.remove(request)
        elif request.state in (State.RESERVED, State.RUNNING):
            self.running.remove(request)
        request.state = State.CLOSED
        if request not in self._stepping:  # otherwise its pages are being written until `update`
            self._release(request)

    def plan(self) -> Plan:
        """The next step. If it has chunks, `update` must follow."""
        self._plan = Plan()
        self._grow()
        budget = self._max_tokens
        # Streams go first, so that a long prompt only gets what they leave.
        for request in sorted(self.running, key=lambda r: len(r.tokens) - r.computed > 1):
            if request.state is State.RUNNING and budget > 0:
                budget -= self._schedule(request, budget)
        self._admit_waiting(budget)
        self._plan.chunks = list(self._stepping.values())
        self._flush()
        return self._plan

    def update(self, results: list[Result]) -> None:
        stepped, self._stepping = self._stepping, {}
        self.pool.release([source for source, _ in self._plan.copies])
        for (request, chunk), result in zip(stepped.items(), results, strict=True):
            if result.error:
                # A failed step may not even have made its copy, so keep only whole earlier pages.
                request.computed = request.published * PAGE_TOKENS
            else:
                request.computed += len(chunk.tokens)
                self.tokens_computed += len(chunk.tokens)
            if request.state is State.CLOSED:
                self._release(request)
            else:
                self._advance(request, result)
        self._flush()

    def _grow(self) -> None:
        """Give each stream the page for its next token, preempting the newest requests for it."""
        for request in list(self.running):
            while request.state is State.RUNNING and len(request.pages) < pages_for(
                len(request.tokens)
            ):
                if self.pool.available:
                    request.pages += self.pool.allocate(1)
                else:
                    self._preempt(self.running.pop())

    def _preempt(self, request: Request) -> None:
        if request.state is State.RESERVED:
            self._events.append((request, Revoked()))
        self._release(request)
        request.state = State.WAITING
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _admit_waiting(self, budget: int) -> None:
        passed_over: list[Request] = []
        while self.waiting and len(self.running) < self._max_sequences:
            request = self.waiting[0]
            if budget == 0 and not request.remote:
                break
            match = self.pool.index.match(request.chain, request.tokens, request.reusable)
            reserve = request.remote and match.tokens < request.reusable
            if not reserve and (budget == 0 or self._next_page_is_coming(request, match)):
                passed_over.append(self.waiting.popleft())
                continue
            if not self._give_pages(request, match, copy=not reserve):
                break
            self.running.append(self.waiting.popleft())
            request.remote = False
            request.state = State.RESERVED if reserve else State.RUNNING
            if reserve:
                self._events.append((request, Reserved()))
            else:
                budget -= self._schedule(request, budget)
        self.waiting.extendleft(reversed(passed_over))

    def _next_page_is_coming(self, request: Request, match: Match) -> bool:
        """Whether a running request is about to compute the first page that this one lacks."""
        page = len(match.pages)
        return (page + 1) * PAGE_TOKENS <= request.reusable and any(
            other.state is State.RUNNING
            and other.published <= page < len(other.chain) - 1
            and other.chain[page + 1] == request.chain[page + 1]
            for other in self.running
        )

    def _give_pages(self, request: Request, match: Match, copy: bool) -> bool:
        """Take pages for all known tokens at once: no two prompts can then block each other."""
        needed = pages_for(len(request.tokens)) - len(match.pages)
        if self.pool.available_after_sharing(match.pages) < needed:
            return False
        self.pool.share(match.pages)
        request.published = len(match.pages)
        request.computed = len(match.pages) * PAGE_TOKENS
        source = match.last_page if copy else None
        if source is not None and self.pool.available_after_sharing([source]) < needed:
            source = None
        if source is not None:
            self.pool.share([source])
        request.pages = match.pages + self.pool.allocate(needed)
        if source is not None:
            self._plan.copies.append((source, request.pages[request.published]))
            request.computed += match.last_tokens
        return True

    def _schedule(self, request: Request, budget: int) -> int:
        start, sampling = request.computed, request.sampling
        end = min(len(request.tokens), start + budget)
        draw = targets = None
        if sampling is not None and sampling.max_tokens > 0 and end == len(request.tokens):
            draw = Draw(sampling, request.choice, request.prompt, request.generated)
        if sampling is not None and request.unscored and end > len(request.prompt_scores):
            first = len(request.prompt_scores)
            targets = Targets(first, request.prompt[first + 1 : end + 1], sampling.logprobs)
        request.cached_tokens = min(request.cached_tokens, start)
        self._stepping[request] = Chunk(
            start, request.tokens[start:end], request.pages, draw, targets
        )
        return end - start

    def _advance(self, request: Request, result: Result) -> None:
        if result.error:
            self._finish(request, Failed(result.error))
            return
        request.prompt_scores += result.target_scores
        caught_up = request.computed == len(request.tokens)
        # Other choices of the request start from the prompt's last page, so offer it part full.
        self._publish(request, partial=request.computed == len(request.prompt))
        if not caught_up:
            return
        for token in result.tokens:
            request.accept(token)
        progress = Progress(result.tokens, result.scores, request.finish_reason())
        if progress.finish:
            self._finish(request, progress)
        else:
            self._events.append((request, progress))

    def _finish(self, request: Request, event: Event) -> None:
        self.running.remove(request)
        request.state = State.FINISHED
        self._events.append((request, event))

    def _publish(self, request: Request, partial: bool = False) -> None:
        full = request.computed // PAGE_TOKENS
        for index in range(request.published, pages_for(request.computed) if partial else full):
            start = index * PAGE_TOKENS
            tokens = tuple(request.tokens[start : min(start + PAGE_TOKENS, request.computed)])
            digest = request.chain[index + 1] if index < full else None
            page = self.pool.publish(request.pages[index], request.chain[index], tokens, digest)
            request.pages[index] = page
        request.published = full

    def _release(self, request: Request) -> None:
        self._publish(request, partial=True)
        self.pool.release(request.pages)
        request.pages, request.computed, request.published = [], 0, 0

    def _flush(self) -> None:
        events, self._events = self._events, []
        for request, event in events:
            if request.state is not State.CLOSED:
                self._notify(request, event)

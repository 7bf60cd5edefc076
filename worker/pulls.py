"""Fills a request's reserved pages from another worker."""

from ..engine.request import Request
from ..kvtransfer import lease
from ..kvtransfer.agent import TransferError
from ..kvtransfer.transport import Transport
from ..wire import worker_pb2 as pb
from ..wire.pages import PAGE_TOKENS, pages_for
from ..wire.rpc import WorkerClient

_MAX_CONNECTIONS = 1024


class Puller:
    def __init__(self, transport: Transport, kv_format: pb.KvFormat) -> None:
        self.tokens_pulled = 0
        self._transport = transport
        self._format = kv_format
        self._clients: dict[str, WorkerClient] = {}  # least recently used first

    async def pull(self, address: str, request: Request, tokens: int, cache_salt: str) -> int:
        """Fetch the pages that the request lacks for its first `tokens` tokens.

        Returns how many of those tokens the other worker had cached. Raises TransferError.
        """
        first_page = request.computed // PAGE_TOKENS
        targets = request.pages[first_page : pages_for(tokens)]

        async def read(grant: pb.Grant) -> None:
            if len(grant.pages) != len(targets):
                raise TransferError(f"{len(grant.pages)} pages were granted, not {len(targets)}")
            await self._transport.pull(grant.source, list(grant.pages), targets)

        wanted = pb.OpenLease(
            tokens=request.tokens[:tokens],
            cache_salt=cache_salt,
            first_page=first_page,
            format=self._format,
        )
        grant = await lease.borrow(self._client(address).lease(), wanted, read)
        self.tokens_pulled += tokens - first_page * PAGE_TOKENS
        return grant.cached_tokens

    def _client(self, address: str) -> WorkerClient:
        known = self._clients.pop(address, None)
        client = self._clients[address] = known or WorkerClient(address)
        if len(self._clients) > _MAX_CONNECTIONS:
            del self._clients[next(iter(self._clients))]  # it closes once its calls have ended
        return client

"""Channels and servers for the generated Worker stubs, with our options and credentials."""

import asyncio
import logging
import re
import resource
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import grpc

from . import worker_pb2 as pb
from . import worker_pb2_grpc as stubs
from .credentials import NO_CREDENTIALS, Credentials

if TYPE_CHECKING:  # these generic types exist only in the type stubs
    GenerateCall: TypeAlias = grpc.aio.StreamStreamCall[pb.Commands, pb.Outputs]
    GenerateContext: TypeAlias = grpc.aio.ServicerContext[pb.Commands, pb.Outputs]
    LeaseCall: TypeAlias = grpc.aio.StreamStreamCall[pb.LeaseRequest, pb.LeaseReply]
    LeaseContext: TypeAlias = grpc.aio.ServicerContext[pb.LeaseRequest, pb.LeaseReply]
    _Stub = stubs.WorkerAsyncStub
else:
    GenerateCall = GenerateContext = LeaseCall = LeaseContext = Any
    _Stub = stubs.WorkerStub

# A call fails with one of these when the other end is gone.
CALL_ERRORS = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError, TimeoutError)

_MESSAGE_LIMIT = [("grpc.max_receive_message_length", 256 << 20)]
_CHANNEL_OPTIONS = [
    *_MESSAGE_LIMIT,
    ("grpc.enable_http_proxy", 0),
    # A new client must not inherit a connection that was cut off.
    ("grpc.use_local_subchannel_pool", 1),
    # The defaults back off to two minutes, which would hide a restarted worker for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]

HANDSHAKE_SECONDS = 10
IDLE_SECONDS = 300  # with no call; a client reconnects by itself at its next one
PING_SECONDS = 30  # between pings, and for the answer to one


def _server_options() -> list[tuple[str, int]]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return [
        *_MESSAGE_LIMIT,
        # With port reuse, gRPC's default, two workers could share a port without either noticing.
        ("grpc.so_reuseport", 0),
        # The other half of the files is kept for probes, KV transfers and calls to other workers.
        ("grpc.max_allowed_incoming_connections", files // 2),
        ("grpc.server_handshake_timeout_ms", int(HANDSHAKE_SECONDS * 1000)),
        ("grpc.max_connection_idle_ms", int(IDLE_SECONDS * 1000)),
        ("grpc.keepalive_time_ms", int(PING_SECONDS * 1000)),
        ("grpc.keepalive_timeout_ms", int(PING_SECONDS * 1000)),
        ("grpc.http2.ping_timeout_ms", int(PING_SECONDS * 1000)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


_Answer = TypeVar("_Answer")


async def answer_of(call: Awaitable[_Answer]) -> _Answer:
    """Awaits a call on a channel that another task may close.

    gRPC then raises CancelledError, which would end the caller as if it had been cancelled itself.
    """
    try:
        return await call
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise TimeoutError("the connection was closed") from None


class WorkerClient(_Stub):
    """The generated stub on a channel of its own, which reconnects by itself."""

    def __init__(self, address: str, credentials: Credentials = NO_CREDENTIALS) -> None:
        options = [*_CHANNEL_OPTIONS, *credentials.channel_options]
        if credentials.channel is None:
            self._channel = grpc.aio.insecure_channel(address, options)
        else:
            self._channel = grpc.aio.secure_channel(address, credentials.channel, options)
        super().__init__(self._channel)
        # gRPC's call credentials work only over TLS, and the token is sent without TLS too.
        for name in pb.DESCRIPTOR.services_by_name["Worker"].methods_by_name:
            setattr(self, name, partial(getattr(self, name), metadata=credentials.metadata))

    async def close(self) -> None:
        await self._channel.close()


# Opens a client to an address, with this process's credentials.
Connect: TypeAlias = Callable[[str], WorkerClient]


class _TokenGuard(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the cluster token, before any of its messages is read."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        if self._credentials.admits(details.invocation_metadata):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(requests: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        message = "the cluster token is missing or differs from the worker's"
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)


class WorkerServer:
    """Serves the Worker service, with TLS if the credentials have a certificate."""

    def __init__(
        self, servicer: stubs.WorkerServicer, credentials: Credentials = NO_CREDENTIALS
    ) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)
        options = _server_options()
        self._server = grpc.aio.server(interceptors=[_TokenGuard(credentials)], options=options)
        stubs.add_WorkerServicer_to_server(servicer, self._server)
        self.start, self.stop, self._tls = self._server.start, self._server.stop, credentials.server

    def bind(self, address: str) -> int:
        """Returns the port. Raises RuntimeError if it cannot listen there."""
        if self._tls is None:
            return self._server.add_insecure_port(address)
        return self._server.add_secure_port(address, self._tls)


def _is_a_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller hangs up just as its call's status is being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def describe_error(error: BaseException) -> str:
    """One short line for a failed call."""
    if isinstance(error, grpc.aio.AioRpcError):
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            tls = re.search(
                r"ssl|tls|hostname verif|peer name", error.details() or "", re.IGNORECASE
            )
            return "the TLS handshake failed; check --cluster-tls-*" if tls else "no connection"
        return error.details() or error.code().name
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or repr(error)

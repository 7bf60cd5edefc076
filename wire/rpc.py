"""Both ends of the Worker service in worker.proto, with types."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import grpc
from google.protobuf.message import Message

from . import worker_pb2 as pb
from .credentials import Credentials
from .errors import StartupError

if TYPE_CHECKING:
    GenerateCall: TypeAlias = grpc.aio.StreamStreamCall[pb.Commands, pb.Outputs]
    GenerateContext: TypeAlias = grpc.aio.ServicerContext[pb.Commands, pb.Outputs]
    LeaseCall: TypeAlias = grpc.aio.StreamStreamCall[pb.LeaseRequest, pb.LeaseReply]
    LeaseContext: TypeAlias = grpc.aio.ServicerContext[pb.LeaseRequest, pb.LeaseReply]
    WatchCall: TypeAlias = grpc.aio.UnaryStreamCall[pb.Empty, pb.Update]
    WatchContext: TypeAlias = grpc.aio.ServicerContext[pb.Empty, pb.Update]
else:
    WatchCall = WatchContext = GenerateCall = GenerateContext = LeaseCall = LeaseContext = Any

# A call fails with one of these when the other end is gone.
CALL_ERRORS = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError, TimeoutError)

_Request = TypeVar("_Request", bound=Message)
_Reply = TypeVar("_Reply", bound=Message)

_SERVICE = "warmturn.Worker"
_MESSAGE_LIMIT = [("grpc.max_receive_message_length", 256 << 20)]
_CHANNEL_OPTIONS = [
    *_MESSAGE_LIMIT,
    ("grpc.enable_http_proxy", 0),
    # A new client must not inherit a connection that was cut off.
    ("grpc.use_local_subchannel_pool", 1),
    # The defaults back off to two minutes, which would hide a restarted worker for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]

_credentials = Credentials()


def use_credentials(credentials: Credentials) -> None:
    """For every client and server that this process makes from now on."""
    global _credentials
    _credentials = credentials


class WorkerClient:
    """A connection to one address. It reconnects by itself."""

    def __init__(self, address: str) -> None:
        self._metadata = _credentials.metadata
        options = [*_CHANNEL_OPTIONS, *_credentials.channel_options]
        if _credentials.channel is None:
            self._channel = grpc.aio.insecure_channel(address, options)
        else:
            self._channel = grpc.aio.secure_channel(address, _credentials.channel, options)

    async def describe(self, seconds: float) -> pb.Report:
        return await self.call("Describe", pb.Empty(), pb.Report, seconds)

    def watch(self) -> WatchCall:
        method = self._channel.unary_stream(
            f"/{_SERVICE}/Watch", pb.Empty.SerializeToString, pb.Update.FromString
        )
        call: Any = method(pb.Empty(), metadata=self._metadata)
        return cast(WatchCall, call)

    async def recall(self, keys: pb.RecordKeys, seconds: float) -> pb.Records:
        return await self.call("Recall", keys, pb.Records, seconds)

    async def call(
        self, name: str, request: Message, reply: type[_Reply], seconds: float
    ) -> _Reply:
        """The other end is a `unary_handler`."""
        method = self._channel.unary_unary(
            f"/{_SERVICE}/{name}", type(request).SerializeToString, reply.FromString
        )
        return await method(request, timeout=seconds, metadata=self._metadata)

    def generate(self) -> GenerateCall:
        call: GenerateCall = self._stream("Generate", pb.Commands, pb.Outputs)
        return call

    def lease(self) -> LeaseCall:
        call: LeaseCall = self._stream("Lease", pb.LeaseRequest, pb.LeaseReply)
        return call

    async def close(self) -> None:
        await self._channel.close()

    def _stream(self, name: str, request: Any, reply: Any) -> Any:
        path = f"/{_SERVICE}/{name}"
        method = self._channel.stream_stream(path, request.SerializeToString, reply.FromString)
        return method(metadata=self._metadata)


Handlers: TypeAlias = "dict[str, grpc.RpcMethodHandler[Any, Any]]"


def unary_handler(
    name: str, request: type[_Request], answer: Callable[[_Request], Awaitable[Message]]
) -> Handlers:
    async def handle(message: _Request, context: object) -> Message:
        return await answer(message)

    return {
        name: grpc.unary_unary_rpc_method_handler(
            handle, request.FromString, lambda reply: reply.SerializeToString()
        )
    }


def describe_handler(describe: Callable[[], pb.Report]) -> Handlers:
    async def handle(request: pb.Empty, context: object) -> pb.Report:
        return describe()

    return {
        "Describe": grpc.unary_unary_rpc_method_handler(
            handle, pb.Empty.FromString, pb.Report.SerializeToString
        )
    }


def watch_handler(watch: Callable[[WatchContext], Awaitable[None]]) -> Handlers:
    async def handle(request: pb.Empty, context: WatchContext) -> None:
        await watch(context)

    return {
        "Watch": grpc.unary_stream_rpc_method_handler(
            handle, pb.Empty.FromString, pb.Update.SerializeToString
        )
    }


def recall_handler(recall: Callable[[pb.RecordKeys], pb.Records]) -> Handlers:
    async def handle(request: pb.RecordKeys, context: object) -> pb.Records:
        return recall(request)

    return {
        "Recall": grpc.unary_unary_rpc_method_handler(
            handle, pb.RecordKeys.FromString, pb.Records.SerializeToString
        )
    }


def generate_handler(generate: Callable[[GenerateContext], Awaitable[None]]) -> Handlers:
    return {"Generate": _stream_handler(generate, pb.Commands, pb.Outputs)}


def lease_handler(lease: Callable[[LeaseContext], Awaitable[None]]) -> Handlers:
    return {"Lease": _stream_handler(lease, pb.LeaseRequest, pb.LeaseReply)}


def _stream_handler(
    function: Callable[[Any], Awaitable[None]], request: Any, reply: Any
) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(requests: object, context: object) -> None:
        await function(context)

    return grpc.stream_stream_rpc_method_handler(
        handle, request.FromString, reply.SerializeToString
    )


class _Guard(grpc.GenericRpcHandler):
    """Sees every call first, and takes those without the token before a message is read."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if self._credentials.admits(details.invocation_metadata):
            return None
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(requests: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        message = "the cluster token is missing or differs from the worker's"
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)


def new_server(handlers: Handlers) -> grpc.aio.Server:
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)
    # With port reuse, gRPC's default, two workers could share a port without either noticing.
    server = grpc.aio.server(options=[*_MESSAGE_LIMIT, ("grpc.so_reuseport", 0)])
    service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
    server.add_generic_rpc_handlers([_Guard(_credentials), service])
    return server


def _is_a_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a caller hangs up just as its call's status is being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def bind(server: grpc.aio.Server, address: str) -> int:
    """Listen, with TLS if this process has a certificate. Returns the port."""
    try:
        if _credentials.server is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, _credentials.server)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}") from error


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

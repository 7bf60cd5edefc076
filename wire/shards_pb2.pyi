from warmturn.wire import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FollowerSetup(_message.Message):
    __slots__ = ("model", "max_model_len", "settings", "rank", "store", "loopback")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    LOOPBACK_FIELD_NUMBER: _ClassVar[int]
    model: str
    max_model_len: int
    settings: str
    rank: int
    store: str
    loopback: bool
    def __init__(self, model: _Optional[str] = ..., max_model_len: _Optional[int] = ..., settings: _Optional[str] = ..., rank: _Optional[int] = ..., store: _Optional[str] = ..., loopback: _Optional[bool] = ...) -> None: ...

class FollowerStep(_message.Message):
    __slots__ = ("chunks", "copies", "advance")
    class ChunkShape(_message.Message):
        __slots__ = ("start", "tokens", "pages", "needs_logits", "block_indices", "block_pages")
        START_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        PAGES_FIELD_NUMBER: _ClassVar[int]
        NEEDS_LOGITS_FIELD_NUMBER: _ClassVar[int]
        BLOCK_INDICES_FIELD_NUMBER: _ClassVar[int]
        BLOCK_PAGES_FIELD_NUMBER: _ClassVar[int]
        start: int
        tokens: int
        pages: _containers.RepeatedScalarFieldContainer[int]
        needs_logits: bool
        block_indices: _containers.RepeatedScalarFieldContainer[int]
        block_pages: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, start: _Optional[int] = ..., tokens: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., needs_logits: _Optional[bool] = ..., block_indices: _Optional[_Iterable[int]] = ..., block_pages: _Optional[_Iterable[int]] = ...) -> None: ...
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    ADVANCE_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[FollowerStep.ChunkShape]
    copies: _containers.RepeatedScalarFieldContainer[int]
    advance: bool
    def __init__(self, chunks: _Optional[_Iterable[_Union[FollowerStep.ChunkShape, _Mapping]]] = ..., copies: _Optional[_Iterable[int]] = ..., advance: _Optional[bool] = ...) -> None: ...

class FollowerRequest(_message.Message):
    __slots__ = ("number", "after_steps", "pull", "cancel", "leases")
    class Pull(_message.Message):
        __slots__ = ("source", "pages", "targets")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        PAGES_FIELD_NUMBER: _ClassVar[int]
        TARGETS_FIELD_NUMBER: _ClassVar[int]
        source: _worker_pb2.Source
        pages: _containers.RepeatedScalarFieldContainer[int]
        targets: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, source: _Optional[_Union[_worker_pb2.Source, _Mapping]] = ..., pages: _Optional[_Iterable[int]] = ..., targets: _Optional[_Iterable[int]] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AFTER_STEPS_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    number: int
    after_steps: int
    pull: FollowerRequest.Pull
    cancel: int
    leases: int
    def __init__(self, number: _Optional[int] = ..., after_steps: _Optional[int] = ..., pull: _Optional[_Union[FollowerRequest.Pull, _Mapping]] = ..., cancel: _Optional[int] = ..., leases: _Optional[int] = ...) -> None: ...

class FollowerReply(_message.Message):
    __slots__ = ("number", "error", "source", "weight_bytes")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    number: int
    error: str
    source: _worker_pb2.Source
    weight_bytes: int
    def __init__(self, number: _Optional[int] = ..., error: _Optional[str] = ..., source: _Optional[_Union[_worker_pb2.Source, _Mapping]] = ..., weight_bytes: _Optional[int] = ...) -> None: ...

from warmturn.wire import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Peers(_message.Message):
    __slots__ = ("own_address", "addresses")
    OWN_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    own_address: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, own_address: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class Adoption(_message.Message):
    __slots__ = ("records", "conversation", "address")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Record]
    conversation: PinnedConversation
    address: str
    def __init__(self, records: _Optional[_Iterable[_Union[_worker_pb2.Record, _Mapping]]] = ..., conversation: _Optional[_Union[PinnedConversation, _Mapping]] = ..., address: _Optional[str] = ...) -> None: ...

class PinnedConversation(_message.Message):
    __slots__ = ("tokens", "cache_salt", "prompt_tokens", "tool", "calls", "age_seconds", "waited_seconds", "pin_seconds")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOOL_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    prompt_tokens: int
    tool: str
    calls: int
    age_seconds: float
    waited_seconds: float
    pin_seconds: float
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., tool: _Optional[str] = ..., calls: _Optional[int] = ..., age_seconds: _Optional[float] = ..., waited_seconds: _Optional[float] = ..., pin_seconds: _Optional[float] = ...) -> None: ...

class Adopted(_message.Message):
    __slots__ = ("refusal",)
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    def __init__(self, refusal: _Optional[str] = ...) -> None: ...

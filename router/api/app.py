"""The routes."""

import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from ...wire.errors import RequestError
from ...wire.settings import RouterSettings
from ..admission import Admission
from ..chat.turn import Turn
from ..cluster import Cluster, NoDecodeWorker, router_stopping
from ..generation import Generation
from ..model import Model
from ..placer import Placer
from ..records import Records
from ..run import Shared
from ..status import worker_statuses
from . import schemas
from .chat import ChatJob
from .completions import CompletionJob
from .errors import install_error_handlers, json_response
from .intake import Intake
from .job import Job, Json
from .messages import read_conversation
from .prompts import check_ids, completion_tokens
from .reply import Reply
from .responses.body import ResponsesBody
from .responses.job import ResponseJob

_Body = TypeVar("_Body", bound=schemas.ModelBody)


class _Api:
    def __init__(
        self,
        model: Model,
        cluster: Cluster,
        admission: Admission,
        settings: RouterSettings,
        max_model_len: int | None,
    ) -> None:
        self._model, self._cluster, self._admission = model, cluster, admission
        self._records = Records(cluster)
        placer = Placer(cluster, settings)
        self._shared = Shared(cluster, placer, self._records, settings.max_retries)
        self._intake, self._max_model_len = Intake(settings.api_key), max_model_len
        self._created = int(time.time())

    async def chat(self, request: Request) -> Response:
        body = await self._read_if_room(schemas.ChatBody, request)
        return self._reply(partial(ChatJob.create, self._model, body, self._records.fetch))

    async def responses(self, request: Request) -> Response:
        body = await self._read_if_room(ResponsesBody, request)
        return self._reply(partial(ResponseJob.create, self._model, body, self._records.fetch))

    async def completions(self, request: Request) -> Response:
        body = await self._read_if_room(schemas.CompletionBody, request)

        async def create(limit: int) -> Job:
            prompts = await completion_tokens(self._model, body)
            return CompletionJob(self._model, body, prompts, limit)

        return self._reply(create, is_chat=False)

    async def tokenize(self, request: Request) -> Response:
        data = await self._intake.read(request)
        body, tokenizer = self._parse(schemas.TokenizeBody, data), self._model.tokenizer
        if body.prompt is not None:
            tokens = await tokenizer.encode(body.prompt, body.add_special_tokens)
        elif data.get("messages") is not None:
            conversation = read_conversation(schemas.parse(schemas.ChatFields, data))
            turn = await Turn.prepare(
                self._model, conversation, self._records.fetch, datetime.now()
            )
            tokens = turn.tokens
        else:
            raise schemas.invalid("prompt", "give either 'prompt' or 'messages'")
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": self._limit_if_known(),
                "tokens": tokens,
                "token_strs": list(map(tokenizer.piece, tokens))
                if body.return_token_strs
                else None,
            }
        )

    async def detokenize(self, request: Request) -> Response:
        body = self._parse(schemas.DetokenizeBody, await self._intake.read(request))
        check_ids(self._model, body.tokens, "tokens")
        return json_response({"prompt": self._model.tokenizer.decode(body.tokens, False)})

    async def models(self, request: Request) -> Response:
        self._intake.authorize(request)
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request) -> Response:
        self._intake.authorize(request)
        self._check_model(request.path_params["name"])
        return json_response(self._model_card())

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        if self._admission.draining:
            raise router_stopping()
        if not self._cluster.ready:
            raise NoDecodeWorker("no decode worker is ready")
        return json_response({"status": "ready"})

    async def status(self, request: Request) -> Response:
        self._intake.authorize(request)
        return json_response(
            {
                "model": self._model.name,
                "workers": await worker_statuses(self._cluster),
                "active_requests": self._admission.active,
                "queued_requests": self._admission.queued,
                "refused_requests": self._admission.refused,
                "resumed_streams": self._cluster.resumed_streams,
            }
        )

    async def _read_if_room(self, kind: type[_Body], request: Request) -> _Body:
        """Overload is refused unread, yet a slow upload takes no place in the queue."""
        self._intake.authorize(request)
        self._admission.check()
        return self._parse(kind, await self._intake.read(request))

    def _reply(self, create: Callable[[int], Awaitable[Job]], is_chat: bool = True) -> Response:
        async def prepare() -> tuple[Job, Generation]:
            job = await create(await self._cluster.when_possible(self._limit))
            return job, Generation(job.id, self._shared, job.prompts, is_chat)

        return Reply(self._admission, prepare)

    def _limit(self) -> int:
        longest = self._cluster.longest_sequence()
        return min(longest, self._max_model_len or longest)

    def _limit_if_known(self) -> int | None:
        return self._limit() if self._cluster.ready else self._max_model_len

    def _model_card(self) -> Json:
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "warmturn",
            "max_model_len": self._limit_if_known(),
        }

    def _parse(self, kind: type[_Body], data: dict[str, Any]) -> _Body:
        body = schemas.parse(kind, data)
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        if name and name != self._model.name:
            message = (
                f"the model '{name[:200]}' does not exist; this server has '{self._model.name}'"
            )
            raise RequestError(message, status=404, param="model", code="model_not_found")


def create_app(
    model: Model,
    cluster: Cluster,
    admission: Admission,
    settings: RouterSettings,
    max_model_len: int | None,
) -> FastAPI:
    api = _Api(model, cluster, admission, settings, max_model_len)
    app = FastAPI(openapi_url=None)
    install_error_handlers(app)
    for method, path, endpoint in [
        ("POST", "/v1/chat/completions", api.chat),
        ("POST", "/v1/completions", api.completions),
        ("POST", "/v1/responses", api.responses),
        ("POST", "/tokenize", api.tokenize),
        ("POST", "/detokenize", api.detokenize),
        ("GET", "/v1/models", api.models),
        ("GET", "/v1/models/{name:path}", api.model),
        ("GET", "/health", api.health),
        ("GET", "/ready", api.ready),
        ("GET", "/status", api.status),
    ]:
        app.add_route(path, endpoint, methods=[method])
    return app

"""The routes."""

import time
from datetime import datetime
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from ...wire.errors import RequestError
from ..chat.turn import Turn
from ..cluster import Cluster
from ..generation import Generation
from ..model import Model
from ..placer import Placer
from ..records import Records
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
        placer: Placer,
        api_key: str | None,
        max_model_len: int | None,
    ) -> None:
        self._model, self._cluster, self._placer = model, cluster, placer
        self._records = Records(cluster)
        self._intake, self._max_model_len = Intake(api_key), max_model_len
        self._created = int(time.time())

    async def chat(self, request: Request) -> Response:
        body = self._parse(schemas.ChatBody, await self._intake.read(request))
        job = await ChatJob.create(self._model, body, self._records.fetch, self._limit())
        return self._reply(job)

    async def responses(self, request: Request) -> Response:
        body = self._parse(ResponsesBody, await self._intake.read(request))
        job = await ResponseJob.create(self._model, body, self._records.fetch, self._limit())
        return self._reply(job)

    async def completions(self, request: Request) -> Response:
        body = self._parse(schemas.CompletionBody, await self._intake.read(request))
        prompts = await completion_tokens(self._model, body)
        return self._reply(CompletionJob(self._model, body, prompts, self._limit()))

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
        if not self._cluster.ready:
            raise RequestError("no decode worker is ready", status=503, code="no_decode_worker")
        return json_response({"status": "ready"})

    async def status(self, request: Request) -> Response:
        self._intake.authorize(request)
        return json_response({"model": self._model.name, "workers": await self._cluster.status()})

    def _reply(self, job: Job) -> Response:
        return Reply(job, Generation(job.id, self._placer, self._records, job.prompts))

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
    model: Model, cluster: Cluster, placer: Placer, api_key: str | None, max_model_len: int | None
) -> FastAPI:
    api = _Api(model, cluster, placer, api_key, max_model_len)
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

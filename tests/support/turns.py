"""Runs turns of a conversation in this process, with replies that the test chooses."""

import asyncio
import json

import llguidance

from warmturn.common.checkpoint import Checkpoint
from warmturn.common.settings import RouterSettings
from warmturn.decode.grammar.matcher import read_tokenizer, with_client_grammar
from warmturn.router.api.bodies import parse
from warmturn.router.api.intake import BodyThreads
from warmturn.router.api.job import JobContext
from warmturn.router.api.openai.chat import ChatJob
from warmturn.router.api.openai.schemas import ChatBody
from warmturn.router.model import Model


class MemoryRecords(dict):
    """Stands in for the routers' and the workers' stores."""

    async def fetch(self, keys):
        return {key: self[key] for key in keys if key in self}


class LocalChat:
    """The chat route without its workers."""

    def __init__(self, model, **settings):
        checkpoint = Checkpoint.find(str(model))
        self.model = Model.load(checkpoint, RouterSettings(**settings))
        self.format, self.records = self.model.chat_format(with_tools=True), MemoryRecords()
        self._tokenizer_file = checkpoint.folder / "tokenizer.json"

    def encode(self, text):
        return self.model.tokenizer.encode(text)

    def job(self, messages, limit=10**6, **fields):
        return self.create(ChatJob, ChatBody, {"messages": messages} | fields, limit)

    def create(self, job_class, body_class, fields, limit=999):
        context = JobContext(self.model, self.records.fetch, limit, BodyThreads())
        return asyncio.run(job_class.create(context, parse(body_class, fields)))

    def prompt(self, messages, **fields):
        return self.job(messages, **fields).prompts[0].tokens

    def prompt_text(self, messages, **fields):
        return self.model.tokenizer.decode(self.prompt(messages, **fields), False)

    def reply(self, messages, tokens, finish="stop", **fields):
        """The prompt, and the message that a client gets when `tokens` are sampled."""
        job = self.job(messages, **fields)
        (prompt,) = job.prompts
        delta = prompt.choices[0].add(tokens, [], finish)
        self.records.update(prompt.end_turn(prompt.choices[0]).records)
        return prompt.tokens, job.whole_choice(delta)["message"]

    def matcher(self, messages, **fields):
        """The request's grammar, as a decode worker would compile it."""
        grammar = self.job(messages, **fields).prompts[0].grammar
        tokenizer = read_tokenizer(self._tokenizer_file, self.model.vocabulary, grammar.end_token)
        source = with_client_grammar(grammar.source, grammar.client_grammar)
        matcher = llguidance.LLMatcher(tokenizer, source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher


def ask(api, messages, **fields):
    """Over HTTP: the first choice, with the usage added."""
    body = api.json("/v1/chat/completions", {"messages": messages, "max_tokens": 300} | fields)
    usage = body["usage"]
    return body["choices"][0] | {
        "cached": usage["prompt_tokens_details"]["cached_tokens"],
        "total": usage["total_tokens"],
        "prompt_tokens": usage["prompt_tokens"],
    }


def refusal(api, path, body):
    """The error of a request that must be refused."""
    status, _, text = api.call(path, body)
    assert status == 400, text
    return json.loads(text)["error"]

"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from fastapi import Response

from ...chat.history import History
from ...model import Model
from ...requests.chat_turn import ChatTurn, read_history
from ..bodies import invalid, parse, parse_for
from ..content import reasoning_wish
from ..job import JobContext, Json
from ..middleware import json_response
from ..prompts import check_ids, decode_prompt, encode_prompt
from .messages import read_conversation
from .schemas import ChatFields, DetokenizeBody, TokenizeBody
from .tools import OpenAiTools


async def tokenize(context: JobContext, data: Json, max_model_len: int | None) -> Response:
    model, run, limit = context.model, context.threads.run, context.limit
    body = await run(lambda: parse_for(model.names, TokenizeBody, data), linear=True)

    def answer(tokens: list[int]) -> Response:
        pieces = [model.tokenizer.piece(t) for t in tokens] if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": max_model_len}
        return json_response(counts | {"tokens": tokens, "token_strs": pieces})

    if (text := body.prompt) is not None:
        return await run(lambda: answer(encode_prompt(model, text, body.add_special_tokens, limit)))
    if data.get("messages") is None:
        raise invalid("prompt", "give either 'prompt' or 'messages'")

    def read() -> History:
        chat = parse(ChatFields, data)
        conversation = read_conversation(model, chat, OpenAiTools(chat.tools, nested=True))
        return read_history(model, conversation, reasoning_wish(chat))

    history = await run(read)
    records = await history.find_records(context.fetch)
    return await run(lambda: answer(ChatTurn(model, history, records, limit).tokens))


def tokenizer_info(model: Model, max_model_len: int | None) -> Response:
    """What lm-eval's remote tokenizer reads: the special tokens and the chat template."""
    chat_format = model.chat_format(with_tools=False)
    info = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_model_len,
        "chat_template": chat_format and chat_format.template.source,
    }
    return json_response(
        dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | model.special_tokens | info
    )


def detokenize(model: Model, data: Json) -> Response:
    body = parse_for(model.names, DetokenizeBody, data)
    check_ids(model, body.tokens, "tokens")
    return json_response({"prompt": decode_prompt(model, body.tokens, "tokens")})

"""A tool loop with the OpenAI Agents SDK, which uses /v1/responses.

warmturn serve
pip install openai-agents
python examples/agents_sdk_tool_loop.py
"""

import asyncio
import os

from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or the SDK sends each run to OpenAI


@function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"get_weather({city!r})")
    return f"It is sunny in {city}, and 21 degrees Celsius."


async def main() -> None:
    client = AsyncOpenAI(
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
        api_key=os.environ.get("OPENAI_API_KEY", "none"),
    )
    model = (await client.models.list()).data[0].id
    agent = Agent(
        name="Forecaster",
        instructions="You answer questions about the weather.",
        model=OpenAIResponsesModel(model, client),
        model_settings=ModelSettings(temperature=0, max_tokens=200),
        tools=[get_weather],
    )
    result = await Runner.run(agent, "What is the weather in Paris?")
    for usage in (response.usage for response in result.raw_responses):
        print(f"[{usage.input_tokens_details.cached_tokens} of {usage.input_tokens} tokens reused]")
    print(result.final_output)


asyncio.run(main())

"""A tool loop with LangChain.

warmturn serve
pip install langchain langchain-openai
python examples/langchain_tool_loop.py
"""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    print(f"get_weather({city!r})")
    return f"It is sunny in {city}, and 21 degrees Celsius."


model = ChatOpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
    model="ibm-granite/granite-3.1-1b-a400m-instruct",
    temperature=0,
    max_tokens=200,
)
agent = create_agent(model, [get_weather])

with tracing_context(enabled=False):
    result = agent.invoke({"messages": [("user", "What is the weather in Paris?")]})

for message in result["messages"]:
    if usage := getattr(message, "usage_metadata", None):
        reused = usage["input_token_details"]["cache_read"]
        print(f"[{reused} of {usage['input_tokens']} tokens reused]")
print(result["messages"][-1].content)

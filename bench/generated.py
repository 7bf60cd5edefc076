"""Draws the conversations of `random`, `chat` and `agent`."""

import itertools
import random
from collections.abc import Iterator

from .conversation import Call, Conversation, Turn
from .presets import Shape
from .settings import WorkloadSettings
from .words import Span, Text, scaled


def generate(shape: Shape, settings: WorkloadSettings, name: str = "") -> Iterator[Conversation]:
    """Endless conversations. Streams with different names share no text but the system prompt."""
    prefix = round(shape.prefix_len * settings.input_scale)
    system: Text = (Span("system", prefix),) if prefix else ""
    for number in itertools.count():
        key = f"{name}/{number}"
        # A generator each, so that a conversation does not depend on those before it.
        draws = random.Random(f"{settings.seed}/{key}")
        turns = (_turn(shape, settings, draws, key, index) for index in range(shape.turns))
        yield Conversation(tuple(turns), system, shape.tools)


def _turn(
    shape: Shape,
    settings: WorkloadSettings,
    draws: random.Random,
    key: str,
    index: int,
) -> Turn:
    def varied(length: int, scale: float) -> int:
        return scaled(length * (1 + shape.random_range_ratio * draws.uniform(-1, 1)), scale)

    input_len = varied(shape.later_input_len if index else shape.input_len, settings.input_scale)
    text = (Span(f"{key}/{index}", input_len),)
    output = varied(shape.later_output_len if index else shape.output_len, settings.output_scale)
    if index == shape.turns - 1:
        return Turn(text, output)
    if shape.tools:
        return Turn(text, output, call=Call(draws.choice(shape.tools), draws.gauss()))
    return Turn(text, output, think_time=shape.think_time * draws.expovariate(1))

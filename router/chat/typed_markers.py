"""Disguises the markers in every string that a client gives a template."""

from collections.abc import Collection
from dataclasses import replace

from ..text.markers import Markers
from .conversation import Call, Conversation, Message, Tool
from .formats import ThoughtFormat, to_json


def disguise_markers(
    conversation: Conversation, markers: Markers, thoughts: ThoughtFormat | None
) -> Conversation:
    # Templates look for these in a past reply, to drop its thought.
    thought_tags = (thoughts.opener, thoughts.closer) if thoughts else ()
    return replace(
        conversation,
        messages=[_message(message, markers, thought_tags) for message in conversation.messages],
        tools=[_tool(tool, markers) for tool in conversation.tools],
        template_variables=markers.disguise_json(conversation.template_variables),
    )


def _message(message: Message, markers: Markers, thought_tags: Collection[str]) -> Message:
    return Message(
        message.role,
        markers.disguise(message.content, but=thought_tags if message.role == "assistant" else ()),
        markers.disguise(message.reasoning),
        tuple(_call(call, markers) for call in message.calls),
        message.name and markers.disguise(message.name, is_label=True),
        message.call_id and markers.disguise(message.call_id),
    )


def _call(call: Call, markers: Markers) -> Call:
    # Parsed first, since JSON can spell a marker with escapes.
    parsed = call.parsed_arguments()
    disguised = markers.disguise_json(parsed)
    arguments = call.arguments if disguised == parsed else to_json(disguised)
    return Call(markers.disguise(call.id), markers.disguise(call.name), arguments)


def _tool(tool: Tool, markers: Markers) -> Tool:
    return replace(
        tool,
        name=markers.disguise(tool.name),
        description=markers.disguise(tool.description),
        parameters=markers.disguise_json(tool.parameters),
    )

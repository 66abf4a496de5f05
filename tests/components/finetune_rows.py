"""Short ways to write rows, for the tests of fine-tuning's data."""

from trainpool.components.llm.chat.shapes import Shapes

INPUTS = ("messages_column", "prompt_column", "completion_column", "text_column", "prompt_template")
FUNCTION = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {
        "type": "object",
        "properties": {"days": {"type": "integer", "description": "How many"}},
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]


def shapes(**named):
    return Shapes(dict.fromkeys(INPUTS, "") | named)


def turn(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, assistant, tool = map(turn, ("system", "user", "assistant", "tool"))


def call(arguments={"days": 3}, name="weather", **more):
    return {**more, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*messages, **more):
    return {"messages": list(messages), **more}

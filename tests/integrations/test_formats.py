"""Tool definitions and answers, checked against the types in OpenAI's and Anthropic's SDKs."""

import collections.abc
import json

import anthropic.types
import jsonschema
import openai.types.chat
import pydantic
import pytest

from warmcell.integrations.tools import Tools

DRAW = "import matplotlib.pyplot as plt; plt.plot([1, 2]); print('drawn')"


def conforms(shape, value):
    def forced(found):  # pydantic checks an Iterable only as it is read
        if isinstance(found, dict):
            return {key: forced(item) for key, item in found.items()}
        return list(map(forced, found)) if isinstance(found, list | collections.abc.Iterator) else found

    adapter = pydantic.TypeAdapter(list[shape])
    return forced(adapter.validate_python(value)) == value


@pytest.fixture
def tools(template):
    with Tools() as made:
        yield made


def test_the_check_can_fail():
    with pytest.raises(pydantic.ValidationError):
        conforms(anthropic.types.MessageParam, [{"role": "user", "content": [{"type": "tool_result"}]}])


def test_anthropic(tools):
    assert conforms(anthropic.types.ToolParam, tools.anthropic)
    jsonschema.validate({"code": "1"}, tools.anthropic[0]["input_schema"])
    calls = [("run_python", {"code": DRAW}), ("run_pyton", {})]
    blocks = [{"type": "tool_use", "id": name, "name": name, "input": given} for name, given in calls]
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = anthropic.types.Message(
        id="m",
        type="message",
        role="assistant",
        model="m",
        usage=usage,
        content=[{"type": "text", "text": "!"}, *blocks],
    )
    answers = tools.answer_anthropic(message)
    assert conforms(anthropic.types.MessageParam, answers)
    drawn, unknown = answers[0]["content"]
    assert ([part["type"] for part in drawn["content"]], drawn["is_error"]) == (["text", "image"], False)
    assert (unknown["is_error"], "did you mean 'run_python'" in unknown["content"][0]["text"]) == (True, True)
    assert tools.answer_anthropic({"role": "assistant", "content": "Done."}) == []


def test_openai(tools):
    assert conforms(openai.types.chat.ChatCompletionFunctionToolParam, tools.openai)
    calls = [
        {"id": str(number), "type": "function", "function": {"name": "run_python", "arguments": arguments}}
        for number, arguments in enumerate([json.dumps({"code": DRAW}), '{"code": '])
    ]
    answers = tools.answer_openai(openai.types.chat.ChatCompletionMessage(role="assistant", tool_calls=calls))
    assert conforms(openai.types.chat.ChatCompletionMessageParam, answers)
    assert [answer["role"] for answer in answers] == ["tool", "tool", "user"]
    assert (answers[0]["content"][:6], answers[1]["content"][:23]) == ("drawn\n", "The arguments are wrong")
    assert answers[2]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")

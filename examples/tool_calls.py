"""The loop that gives a model its tools. The model here is scripted, so that this needs no API key."""

from warmcell.integrations.tools import Tools


def ask_model(messages, tools):
    """Stands for anthropic.Anthropic().messages.create(..., messages=messages, tools=tools).content."""
    if len(messages) == 1:
        return [
            {"type": "tool_use", "id": "1", "name": tools[0]["name"], "input": {"code": "sum(range(101))"}}
        ]
    [result] = messages[-1]["content"]
    return [{"type": "text", "text": f"It is {result['content'][0]['text']}."}]


messages = [{"role": "user", "content": "What is the sum of the numbers up to 100?"}]
with Tools() as tools:  # for OpenAI, use tools.openai and tools.answer_openai
    while True:
        messages.append({"role": "assistant", "content": ask_model(messages, tools.anthropic)})
        if not (answers := tools.answer_anthropic(messages[-1])):
            break
        messages += answers

print(messages[-1]["content"][0]["text"])

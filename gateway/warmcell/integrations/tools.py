"""The toolbox in OpenAI's and Anthropic's message formats. It takes dicts, or their SDKs' objects."""

import base64
from collections.abc import Mapping
from typing import Any, Self

from warmcell.integrations.toolbox import Reply, Toolbox
from warmcell.sdk import AsyncSandbox, Sandbox
from warmcell.sdk.decorators import Facade, blocking

Json = dict[str, Any]


class AsyncTools:
    """A model's tools for `box`, or else for a sandbox of their own.

    The other arguments are Toolbox's and the Sandbox's.
    """

    def __init__(self, box: AsyncSandbox | None = None, **options: Any) -> None:
        self._toolbox = Toolbox(box, **options)
        definitions = self._toolbox.definitions()
        self.anthropic: list[Json] = [
            {"name": name, "description": description, "input_schema": schema}
            for name, description, schema in definitions
        ]
        self.openai: list[Json] = [
            {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
            for name, description, schema in definitions
        ]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._toolbox.close()

    async def answer_anthropic(self, message: object) -> list[Json]:
        """The messages to add after an assistant's: none if it called no tool."""
        content, results = _fields(message).get("content"), []
        for block in map(_fields, content if isinstance(content, list) else []):
            if block["type"] == "tool_use":
                reply = await self._toolbox.call(block["name"], block["input"])
                sources = [
                    {"type": "base64", "media_type": "image/png", "data": png} for png in base64_images(reply)
                ]
                parts = [
                    {"type": "text", "text": reply.text},
                    *({"type": "image", "source": s} for s in sources),
                ]
                results.append(
                    {
                        "type": "tool_result",
                        "tool_use_id": block["id"],
                        "content": parts,
                        "is_error": reply.is_error,
                    }
                )
        return [{"role": "user", "content": results}] if results else []

    async def answer_openai(self, message: object) -> list[Json]:
        """The same for Chat Completions, where a tool can give only text. So images follow as the user's."""
        answers: list[Json] = []
        images: list[Json] = []
        for call in map(_fields, _fields(message).get("tool_calls") or []):
            function = _fields(call["function"])
            reply = await self._toolbox.call(function["name"], function["arguments"])
            answers.append({"role": "tool", "tool_call_id": call["id"], "content": reply.text})
            urls = (f"data:image/png;base64,{png}" for png in base64_images(reply))
            images += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return answers + ([{"role": "user", "content": images}] if images else [])


class Tools(Facade[AsyncTools]):
    """AsyncTools, waited for."""

    def __init__(self, box: Sandbox | None = None, **options: Any) -> None:
        self._inner = AsyncTools(box._inner if box else None, **options)
        self.anthropic, self.openai = self._inner.anthropic, self._inner.openai

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    answer_anthropic = blocking(AsyncTools.answer_anthropic)
    answer_openai = blocking(AsyncTools.answer_openai)
    close = blocking(AsyncTools.close)


def base64_images(reply: Reply) -> list[str]:
    return [base64.b64encode(image).decode() for image in reply.images]


def _fields(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else vars(value)

from e2b import Sandbox
from smolagents import ChatMessage, CodeAgent, Model, tool


class Scripted(Model):
    def __init__(self, *cells):
        super().__init__()
        self._cells = iter(cells)
        self.last_seen = ""

    def generate(self, messages, **_):
        self.last_seen = str(messages)
        return ChatMessage(role="assistant", content=f"<code>\n{next(self._cells)}\n</code>")


@tool
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any whole number.
    """
    return 2 * number


def test_a_code_agent_runs_its_steps_and_tools_in_a_sandbox():
    model = Scripted(
        "import socket; total = double(sum(numbers)); print(socket.gethostname())",
        "total / 0",
        "final_answer({'total': total})",
    )
    with CodeAgent([double], model, executor_type="e2b") as agent:
        assert agent.run("Add these up, twice.", additional_args={"numbers": [1, 20]}) == {"total": 42}
        assert len(Sandbox.list().next_items()) == 1
    assert "warmcell-" in model.last_seen
    assert "ZeroDivisionError" in model.last_seen
    assert Sandbox.list().next_items() == []

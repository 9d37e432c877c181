import concurrent.futures

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter.charts import BarChart, LineChart

PLOTS = """
import matplotlib.pyplot as plt
plt.plot([1, 2], [3, 5], label="up"); plt.xlabel("Time (s)"); plt.title("Line"); plt.show()
plt.bar(["a", "b"], [4, 6]); plt.show()
plt.boxplot([[1, 2, 3, 4, 50]], tick_labels=["c"]); plt.show()
"""


@pytest.fixture(scope="module", params=["kernel", "context"])
def run(request, box):
    """Each test that uses this runs in the default context, and in a new one."""
    context = box.create_code_context() if request.param == "context" else None
    return lambda code, **options: box.run_code(code, context=context, **options)


def test_output_results_and_errors(run):
    heard = []
    first = run("import sys; print('out'); print('err', file=sys.stderr); 'text'", on_stdout=heard.append)
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr), first.text) == ("out\n", "err\n", "text")
    assert [message.line for message in heard] == first.logs.stdout
    failed = run("1 / 0")
    assert (failed.error.name, failed.error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.error.traceback
    assert "\x1b" not in failed.error.traceback
    assert failed.execution_count == first.execution_count + 1
    assert run("def").error.name == "SyntaxError"


def test_text_that_has_other_kinds_of_line_break(run):
    assert "".join(run(r"print('a\x85b\u2028c\u2029d')").logs.stdout) == "a\x85b\u2028c\u2029d\n"


def test_data_in_e2bs_shapes(run):
    (frame,) = run("import pandas as pd; pd.DataFrame({'a': [1, None], 'b': ['x', 'y']})").results
    assert frame.data == {"a": [1, None], "b": ["x", "y"]}
    assert frame.html
    assert run("{'a': [1, 2]}").results[0].json == {"a": [1, 2]}
    assert run("{'a': [0] * 500_000}").results[0].json is None


def test_charts_in_e2bs_shapes(run):
    line, bars, boxes = (result.chart for result in run(PLOTS).results if result.png)
    assert isinstance(line, LineChart)
    assert (line.title, line.x_unit, line.elements[0].label) == ("Line", "s", "up")
    assert line.elements[0].points == [(1, 3), (2, 5)]
    assert isinstance(bars, BarChart)
    assert [(bar.label, bar.value) for bar in bars.elements] == [("a", 4), ("b", 6)]
    assert [(box.label, box.median, box.max, box.outliers) for box in boxes.elements] == [("c", 3, 4, [50])]


def test_variables_are_for_one_call(run):
    code = "import os; os.environ['GREETING']"
    assert (run(code, envs={"GREETING": "bye"}).text, run(code).text) == ("bye", "hello")


def test_hanging_up_interrupts_the_cell(run):
    run("import time; kept = 1")
    with pytest.raises(TimeoutException):
        run("time.sleep(1000)", timeout=2)
    assert run("kept").text == "1"


def test_cells_that_are_sent_together_take_turns(run):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        executions = list(pool.map(lambda n: run(f"print('{n}' * 300_000)"), range(4)))
    assert ["".join(one.logs.stdout) for one in executions] == [f"{n}" * 300_000 + "\n" for n in range(4)]


def test_contexts_share_files_and_nothing_else(box):
    context = box.create_code_context(cwd="/tmp")
    box.run_code("mine = 1; open('/tmp/shared', 'w').write('x')")
    assert box.run_code("open('shared').read(), 'mine' in dir()", context=context).text == "('x', False)"
    assert (context.id, "/tmp") in [(one.id, one.cwd) for one in box.list_code_contexts()]
    box.run_code("theirs = 1", context=context)
    box.restart_code_context(context)
    assert box.run_code("theirs", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(NotFoundException):
        box.run_code("1", context=context)
    assert box.run_code("mine").text == "1"


def test_bash_keeps_its_state_through_an_interrupt_and_starts_anew_after_exit(box):
    def bash(code, **options):
        return box.run_code(code, language="bash", **options)

    bash("kept=1; cd /tmp")
    with pytest.raises(TimeoutException):
        bash("sleep 1000; kept=2", timeout=2)
    assert "".join(bash('echo "$kept $PWD $ONCE"', envs={"ONCE": "a 'b"}).logs.stdout) == "1 /tmp a 'b\n"
    assert bash("false").error.value == "1"
    assert bash("exit 4").error.name == "ContextEnded"
    assert "".join(bash('echo "$kept$ONCE$PWD"').logs.stdout) == "/home/user\n"


def test_a_context_starts_whatever_a_cell_has_done_to_the_search_paths(create):
    sandbox = create()
    sandbox.run_code("import os; os.environ.update(PYTHONPATH='/tmp', PATH='/nowhere')")
    assert (
        sandbox.run_code("import sys; '/tmp' in sys.path", context=sandbox.create_code_context()).text
        == "True"
    )


def test_other_languages_are_refused(box):
    with pytest.raises(SandboxException, match="python and bash, and not in 'r'"):
        box.run_code("1", language="r")
    with pytest.raises(SandboxException, match="python and bash"):
        box.create_code_context(language="javascript")


def test_a_kernel_that_dies_says_so_and_keeps_its_files(create):
    sandbox = create()
    sandbox.files.write("kept", "x")
    assert sandbox.run_code("import os; os._exit(1)").error.name == "KernelDead"
    assert sandbox.run_code("open('kept').read()").text == "x"

"""Each kind of result, from a real kernel, in the console."""

import nbformat
import pytest
from consoles import draft, enter, looks, press, run, visit
from playwright.sync_api import expect

RICH = r"""
import pandas as pd, plotly.express as px
from IPython.display import JSON, Latex, Markdown
display(Markdown("## Totals\nThe *mean* is $\\frac{a_b}{2}$, or `$5`.\n\n| a | b |\n|-|-:|\n| 1 | 2 |"))
display(Latex(r"$$\int_0^1 x^2\,dx$$"), JSON({"outer": {"inner": [1, None]}}))
display(pd.DataFrame({"n": [1, 5, 9]}).style.highlight_max(color="yellow").bar(color="lightblue"))
px.line(x=[1, 2, 3], y=[3, 1, 2], title="Drawn by plotly", height=260)
"""
REDRAWN = r"""
import sys, tqdm, tqdm.notebook, ipywidgets
from IPython.display import clear_output
for n in range(3):
    clear_output(wait=True)
    print("round", n)
handle = display("first", display_id=True)
for _ in tqdm.tqdm(range(30), mininterval=0, ncols=60): pass
for _ in tqdm.notebook.tqdm(range(7), desc="Loading"): pass
display(out := ipywidgets.Output())
for n in range(3):
    with out:
        clear_output()
        print("inner", n)
"""


@pytest.fixture
def kernel(page, gateway, errors):
    with gateway.kernel() as made:
        visit(page, gateway, made)
        yield made


def test_rich_results_are_drawn_kept_and_downloaded(page, kernel):
    run(page, RICH)
    draft(page, "not_yet_run")
    for _ in ("as it came", "after a reload"):
        shown = page.locator(".output")
        expect(shown.get_by_role("heading", name="Totals")).to_be_visible()
        expect(shown.locator("math")).to_have_count(2)
        expect(shown.locator("mfrac msub, code:text-is('$5')")).to_have_count(2)
        shown.get_by_text("outer").click()
        expect(shown.locator(".json")).to_contain_text("inner: 2 items")
        expect(nine := shown.get_by_role("cell", name="9")).to_have_css("color", "rgb(41, 32, 25)")
        assert "linear-gradient" in nine.evaluate("cell => cell.style.backgroundImage")
        shown.locator("iframe").scroll_into_view_if_needed()
        expect(shown.frame_locator("iframe").get_by_text("Drawn by plotly")).to_be_visible()
        looks(page, "rich")
        page.reload()
    with page.expect_download() as download:
        press(page, "Download notebook")
    nbformat.validate(notebook := nbformat.read(download.value.path(), 4))
    assert [(cell.source, len(cell.outputs)) for cell in notebook.cells] == [(RICH, 5), ("not_yet_run", 0)]


def test_what_is_redrawn_shows_its_last_state(page, kernel):
    shown = run(page, REDRAWN)
    run(page, "handle.update('second')")
    expect(shown.locator("pre")).to_contain_text(["round 2", "'second'", "30/30", "inner 2"])
    assert [old for old in ("round 1", "first", "29/30", "inner 1") if old in shown.inner_text()] == []
    expect(shown.locator("progress")).to_have_js_property("position", 1)
    expect(run(page, "len?")).to_contain_text("Return the number of items")
    cell = enter(page, "input('Name? ').upper()")
    cell.get_by_label("Name?").fill("ada")
    page.keyboard.press("Enter")
    expect(cell.locator(".output")).to_contain_text("'ADA'")
    expect(page.get_by_label("Python code")).to_be_focused()
    page.shoot("redrawn")
    page.reload()
    expect(shown.locator("pre")).to_contain_text(["round 2", "'second'", "30/30", "inner 2"])
    assert "inner 1" not in shown.inner_text()
    expect(page.locator("#run")).to_be_in_viewport()


def test_a_crash_and_a_restart_end_their_cells(page, kernel):
    expect(run(page, "import os; os._exit(1)").locator(".message")).to_be_visible()
    expect(run(page, "x = 1; x")).to_contain_text("1")
    press(page, "Restart")
    press(page, "Restart it")
    expect(page.locator("#restart")).not_to_have_attribute("aria-busy", "true")
    expect(run(page, "x")).to_contain_text("NameError")


def test_lists_and_media_say_what_they_are(page, kernel):
    forms = [{"text/markdown": "3. [x] done\n4. [ ] to do"}, {"text/html": "<audio>Unsupported</audio>"}]
    forms.append({"text/html": "<progress value=3 max=12></progress>"})
    shown = run(page, f"for form in {forms}: display(form, raw=True)")
    expect(shown.locator("ol[start='3'] li")).to_have_text(["☑ done", "☐ to do"])
    expect(shown).to_contain_text("[audio, which plays only in JupyterLab]")
    expect(shown.locator("progress")).to_have_js_property("position", 0.25)


def test_an_error_leads_with_its_message_and_cut_output_says_so(page, kernel):
    shown = run(page, "import pandas as pd; pd.DataFrame({'a': [1]})['nope']")
    expect(shown.locator(".message")).to_be_in_viewport()
    assert shown.inner_text().startswith("KeyError: 'nope'")
    looks(page, "error")
    lines = run(page, "print(*range(60_000), sep='\\n')").inner_text().split("\n")
    [note] = [line for line in lines if line and not line.isdigit()]
    kept = [int(line) for line in lines if line.isdigit()]
    assert (kept[0], kept[-1], note) == (0, 59_999, f"[{60_000 - len(kept):,} lines were cut here]")
    expect(run(page, "print('x' * 10**6)")).to_contain_text("x [the rest of this line was cut]")
    table = run(page, "display({'text/html': '<table>' + '<tr><td>1' * 10_001}, raw=True)")
    expect(table).to_contain_text("[this was cut after 20,000 elements of HTML]")
    expect(run(page, "for n in range(350): display(n)")).to_contain_text("99[50 outputs were cut here]150")

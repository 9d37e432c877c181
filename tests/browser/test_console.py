"""The console, in Chromium."""

import select
import socket
from pathlib import Path

import pytest
from consoles import enter, looks, press, run, stop
from playwright.sync_api import expect

from gateways import Gateway


def test_from_signing_in_to_stopping(page, gateway, errors):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(gateway.url)
    for token in ("wrong", gateway.token):
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token + "\n")
        if token == "wrong":
            expect(page.get_by_text("That token is wrong")).to_be_visible()
            page.shoot("sign-in")
    expect(page.get_by_text("No kernels yet")).to_be_visible()
    page.shoot("welcome")
    press(page, "Run an example")
    expect(page.get_by_role("img", name="A line chart. Daily sales")).to_have_js_property("complete", True)
    state, facts = page.locator("#kernel-name .state"), page.locator("#facts")
    for fact in ("MiB", "Sleeps in"):
        expect(facts).to_contain_text(fact)
    is_vm = gateway.http.get("/api/kernels").json()[0]["warmcell"]["backend"] != "gvisor"
    assert ("VM" in page.locator("body").text_content()) == is_vm

    with page.expect_download() as download:
        page.get_by_title("Download sales.csv").click()
    assert Path(download.value.path()).read_text().startswith(",North,South,West\n2025-01-01")
    dropped = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['n\\n7'], 'notes é.csv')); return d }"
    )
    page.dispatch_event(".composer .CodeMirror-scroll", "drop", {"dataTransfer": dropped})
    expect(page.get_by_title("Download notes é.csv")).to_be_visible()

    press(page, "Fork")
    expect(page.locator("#about")).to_contain_text("A fork of")
    expect(page.locator("#kernels li")).to_have_count(2)
    expect(run(page, "pd.read_csv('notes é.csv')").get_by_role("cell", name="7")).to_be_visible()
    expect(run(page, "sales.nothing")).to_contain_text("AttributeError: 'DataFrame' object has no attribute")
    cell = enter(page, "print('so far', flush=True); import time; time.sleep(1000)")
    expect(cell.locator(".output")).to_have_text("so far")
    press(page, "Interrupt")
    expect(cell).to_contain_text("KeyboardInterrupt")
    press(page, "Suspend")
    expect(state).to_have_text("suspended")

    expect(page.locator("#kernels a").first).to_contain_text("fork of")
    page.locator("#kernels a").last.press("Enter")
    expect(state).to_have_text("idle")
    press(page, "Suspend")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(state).to_have_text("idle")
    expect(facts).not_to_contain_text("Resumed in–")
    looks(page, "console")
    for left in (1, 0):
        page.locator("#kernels a").first.click()
        stop(page)
        expect(page.locator("#kernels li")).to_have_count(left)
    expect(page.get_by_text("No kernels yet")).to_be_visible()
    assert [
        url for url in requests if not url.startswith((gateway.url, "data:", "blob:")) or gateway.token in url
    ] == []


@pytest.mark.parametrize(
    ("page", "with_policy"), [({}, True), ({"bypass_csp": True}, False)], indirect=["page"]
)
def test_a_guests_output_neither_runs_nor_fetches(page, gateway, errors, with_policy):
    """Also with the page's security policy taken away, so that each layer is seen to hold."""
    with socket.create_server(("127.0.0.1", 0)) as listener, gateway.kernel() as kernel:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        script = "top.ran = 1"
        html = f"""<b onclick="{script}" style="background: url({url})">kept</b><script>{script}</script>
            <img src="{url}" onerror="{script}"><link rel="preconnect" href="{url}">
            <style>@import "{url}"; b {{ background-image: url({url}) }} @font-face {{ src: url({url}) }}
            #i {{ background-image: linear-gradient(red, red), image-set("{url}" 1x) }}</style><i id="i">i</i>
            <iframe src="{url}"></iframe><meta http-equiv="refresh" content="0; {url}">
            <video poster="{url}"></video>
            <form><input name="childNodes"></form><a href="javascript:{script}">link</a>
            <table background="{url}">"""
        svg = f'''<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="{script}">
            <image href="{url}"/></svg>'''
        gateway.http.put(f"{kernel}/files/<img src=x onerror=top.ran=1>.html", content=html)
        page.goto(f"{gateway.url}/#token={gateway.token}")
        shown = run(
            page, f"for form in {[{'text/html': html}, {'image/svg+xml': svg}]}: display(form, raw=True)"
        )
        shown.get_by_text("kept").click()
        expect(shown.locator("img")).to_have_js_property("naturalWidth", 9)
        link = f'<a href="{url}" target="_self">title</a>'
        figure = {
            "data": [{"type": "image", "source": url}],
            "layout": {"title": {"text": link}, "images": [{"source": url}]},
        }
        forms = [
            {"text/markdown": f"![a]({url}) [b](javascript:{script}) $\\href{{{url}}}{{c}}$ {html}"},
            {"text/latex": f"$\\includegraphics{{{url}}}$"},
            {"application/vnd.plotly.v1+json": figure},
            {"application/vnd.plotly.v1+json": {"data": [{"type": "scattermap"}]}},
            {"application/javascript": script},
        ]
        shown = run(page, f"for form in {forms}: display(form, raw=True)")
        shown.frame_locator("iframe").get_by_text("title").click(force=True)
        expect(shown).to_contain_text("the console does not draw it")
        expect(shown.locator("a, img, [href], [src]:not(iframe)")).to_have_count(0)
        assert page.frames[1].evaluate("[origin, document.querySelectorAll('a[*|href]').length]") == [
            "null",
            0,
        ]
        expect(run(page, f"print({html!r})")).to_contain_text("<script>")
        with page.expect_download():
            page.locator("#files button").click()
        assert (page.evaluate("top.ran"), page.url) == (None, f"{gateway.url}/#kernel={kernel[13:]}")
        assert select.select([listener], [], [], 0)[0] == []
        if with_policy:
            blocked = "new Promise(done => { onsecuritypolicyviolation = done; new Image().src = url })"
            page.evaluate(f"url => {blocked}.then(() => null)", url)
        else:  # this listener would have heard
            page.evaluate("url => { new Image().src = url }", url)
            assert select.select([listener], [], [], 60)[0]


def test_refusals_and_a_gateway_that_has_gone_are_shown(page, template, tmp_path, errors):
    with Gateway(tmp_path, "--max-kernels", 1, "--base-path", "/under") as gateway:
        page.goto(f"{gateway.url}#token={gateway.token}")
        press(page, "Start an empty kernel")
        press(page, "New kernel")
        expect(page.locator("#problem")).to_contain_text("`max_kernels` of 1")
    expect(page.get_by_text("The gateway is not answering")).to_be_visible()

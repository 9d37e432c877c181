"""The console keeps a person's work, and keeps it from the next. All through nginx, under a base path."""

import contextlib

import pytest
from consoles import draft, enter, press, run, visit
from playwright.sync_api import expect

from gateways import Gateway, Server
from listeners import free_port, nginx

COUNT = """import os, time
n = 0
while not os.path.exists("stop"):
    print(n := n + 1, flush=True)
    time.sleep(0.02)"""
LEFT = "async () => [await indexedDB.databases(), {...sessionStorage}, {...localStorage}, document.cookie]"


class Site:
    def __init__(self, folder, stack):
        self._folder, self._port = folder, free_port()
        self.start()
        stack.callback(lambda: self.gateway.__exit__())
        self.url = stack.enter_context(nginx(folder, f"http://127.0.0.1:{self._port}")) + "/warmcell"

    def start(self):
        self.gateway = Gateway(self._folder, f"--port={self._port}", "--base-path=/warmcell")

    def owner(self, *arguments):
        return Server(self.url, self.gateway.tokens("create", *arguments))


@pytest.fixture(scope="module")
def site(template, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("site"), stack)


@pytest.fixture
def ada(site, errors):
    yield (ada := site.owner("ada"))
    for kernel in site.gateway.http.get("/api/kernels").json():
        site.gateway.http.delete(f"/api/kernels/{kernel['id']}")
    ada.http.close()


def editor(page):
    return page.locator(".composer .CodeMirror").evaluate("node => node.CodeMirror.getValue()")


def goes_on(page):
    output = page.locator(".cell .stdout").first
    lines = output.inner_text().count("\n")
    page.wait_for_function(
        "n => document.querySelector('.stdout')?.textContent.split('\\n').length > n", arg=lines + 10
    )


def test_a_cell_goes_on_and_misses_no_line_through_reloads_and_a_restart(page, site, ada):
    older, _ = ada.create(alias="older"), ada.create()
    visit(page, ada, older)
    enter(page, COUNT), enter(page, "n")
    draft(page, "half a thought")
    for _ in range(3):
        goes_on(page)
        page.reload()
    expect(page.locator(".cell .status")).to_have_text(["Running…", "Queued"])
    assert (editor(page), page.locator("#kernel-name button").inner_text()) == ("half a thought", "older")

    site.gateway.__exit__()
    expect(page.get_by_text("The gateway is not answering")).to_be_visible()
    press(page, "Fork")
    expect(page.locator("#problem")).to_contain_text("could not be reached")
    page.locator(".composer .CodeMirror").evaluate("node => node.CodeMirror.setValue('')")
    expect(enter(page, "'sent late'")).to_contain_text("Waiting for the gateway")
    site.start()
    expect(page.locator(".banner:visible")).to_have_count(0)
    goes_on(page)
    ada.http.put(f"{older}/files/stop").raise_for_status()
    expect((outputs := page.locator(".output")).nth(2)).to_have_text("'sent late'")
    assert outputs.first.inner_text().split() == [str(n + 1) for n in range(int(outputs.nth(1).inner_text()))]


def test_a_cell_that_a_crash_has_ended_says_so(page, site, ada):
    visit(page, ada, ada.create())
    cell = enter(page, COUNT)
    goes_on(page)
    site.gateway.kill()
    site.gateway.__exit__()
    site.start()
    expect(cell).to_contain_text("No result came")
    expect(run(page, "1")).to_contain_text("memory was lost")


def test_interrupt_works_behind_many_queued_cells(page, ada):
    visit(page, ada, ada.create())
    expect(enter(page, COUNT).locator(".stdout")).to_be_visible()
    for _ in range(7):
        expect(enter(page, "'queued'").locator(".status")).to_have_text("Queued")
    press(page, "Interrupt")
    expect(page.locator(".cell").first).to_contain_text("KeyboardInterrupt")
    expect(page.locator(".status:text-is('Not run')")).to_have_count(7)
    expect(run(page, "n > 0")).to_have_text("True")


@pytest.mark.parametrize("how", ["signs out", "is revoked", "is followed by a pasted link"])
def test_the_next_owner_finds_nothing_of_one_who(page, site, ada, how):
    bob = site.owner("bob", "--admin")  # who can see her kernel
    visit(page, ada, kernel := ada.create())
    run(page, "'hush-hush'")
    draft(page, "hush-hush")
    if how == "signs out":
        (other := page.context.new_page()).goto(f"{site.url}/#token={ada.token}")
        expect(other.locator(".cell")).to_have_count(1)
        press(page, "Sign out")
        for tab in (page, other):
            expect(tab.get_by_label("Token")).to_be_visible()
        assert (page.evaluate(LEFT), page.url) == ([[], {}, {}, ""], f"{site.url}/")
    elif how == "is revoked":
        site.gateway.tokens("revoke", ada.token.split("_")[1])
        expect(page.get_by_text("no longer valid")).to_be_visible()
    if how == "is followed by a pasted link":
        page.evaluate("token => location.hash = `token=${token}`", bob.token)
    else:
        page.get_by_label("Token").fill(bob.token)
        press(page, "Sign in")
    expect(page.get_by_text("Choose a kernel.")).to_be_visible()  # and not hers, unasked
    page.locator("#kernels a", has_text="ada").click()
    expect(page.locator("#kernel-name button")).to_have_text(f"ada's {kernel[13:21]}")
    draft(page, "")
    page.keyboard.press("Control+z")
    assert ("hush" in page.content(), editor(page), bob.token in page.url) == (False, "", False)
    assert [database["name"] for database in page.evaluate(LEFT)[0]] == ["warmcell /warmcell/ bob"]


def test_a_second_tab_takes_a_kernel_over_and_one_that_has_gone_stays_chosen(page, site, ada):
    _, kernel = ada.create(), ada.create()
    visit(page, ada, kernel)
    run(page, "x = 1")
    visit(other := page.context.new_page(), ada)
    expect(page.get_by_text("open in another tab")).to_be_visible()
    expect(run(other, "x + 1")).to_have_text("2")
    press(page, "Use it here")
    expect(page.locator(".cell")).to_have_count(2)
    ada.http.delete(kernel)
    expect(page.get_by_text("This kernel has been stopped")).to_be_visible()
    expect(page.locator(".composer")).to_be_hidden()
    assert (page.locator(".cell").count(), page.url.endswith(kernel[13:])) == (2, True)


def test_files_stay_current_without_keeping_it_awake_and_an_upload_asks_first(page, ada, tmp_path):
    visit(page, ada, kernel := ada.create())
    ada.http.put(f"{kernel}/files/a.txt", content=b"theirs")
    expect(page.get_by_title("Download a.txt")).to_contain_text("6 B")
    (tmp_path / "a.txt").write_text("mine")
    for answer, content in (("Cancel", b"theirs"), ("Replace it", b"mine")):
        page.locator("#picker").set_input_files(tmp_path / "a.txt")
        press(page, answer)
        expect(page.locator("#files-note")).to_contain_text("Drop a file")
        assert ada.http.get(f"{kernel}/files/a.txt").content == content
    ada.http.patch(kernel, json={"idle_suspend": 3}).raise_for_status()
    expect(page.locator("#files-note")).to_contain_text("asleep")
    expect(page.locator("#kernel-name .state")).to_have_text("suspended")

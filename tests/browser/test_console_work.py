"""The console keeps a person's work, and keeps it from the next. All through nginx, under a base path."""

import contextlib
import datetime

import pytest
from consoles import choose, draft, enter, looks, press, run, stop, visit
from playwright.sync_api import expect

from gateways import Gateway, Server
from helpers import wait_for, write_files
from listeners import free_port, nginx

COUNT = """import os, time
n = 0
while not os.path.exists("stop"):
    print(n := n + 1, flush=True)
    time.sleep(0.02)"""
THREADED = """import os, threading, time
def wait(name):
    while not os.path.exists(name): time.sleep(0.02)
threading.Thread(target=lambda: [wait("later"), print("late", flush=True)]).start()
print("early", flush=True)
wait("stop")"""
LEFT = "async () => [await indexedDB.databases(), {...sessionStorage}, {...localStorage}, document.cookie]"
HOLD_STORAGE = """async () => {
    const opening = indexedDB.open((await indexedDB.databases())[0].name);
    await new Promise((resolve) => (opening.onsuccess = resolve));
    const pads = opening.result.transaction("pads", "readwrite").objectStore("pads");
    const hold = () => (isHeld ? (pads.count().onsuccess = hold) : opening.result.close());
    isHeld = true;
    hold();
}"""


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


def for_method(method, handle):
    """A route's handler that lets requests of other methods through."""
    return lambda route: handle(route) if route.request.method == method else route.fallback()


def reload(page):
    page.reload()
    expect(page.locator("#kernel:not([inert])")).to_be_visible()


def kept_for(page, site, kernel):
    """The output of each cell, and the draft, that a new page shows for a kernel that has gone."""
    page.goto(f"{site.url}/#kernel={kernel[13:]}")
    reload(page)
    expect(page.get_by_text("This kernel has been stopped")).to_be_visible()
    return [cell.locator(".output").inner_text() for cell in page.locator(".cell").all()], editor(page)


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
    expect(page.get_by_role("button", name="Run", exact=True)).to_be_hidden()
    assert (page.locator(".cell").count(), page.url.endswith(kernel[13:])) == (2, True)


def test_a_tab_that_returns_to_a_kernel_has_what_another_did_there(page, ada):
    first, second = ada.create(), ada.create()
    visit(page, ada, first)
    run(page, "1")
    choose(page, second)
    visit(other := page.context.new_page(), ada, first)
    run(other, "2")
    other.close()
    choose(page, first)
    expect(page.locator(".cell")).to_have_count(2)
    run(page, "3")
    page.reload()
    expect(page.locator(".output")).to_have_text(["1", "2", "3"])


def test_an_expired_kernels_code_is_kept_until_it_is_forgotten_and_a_stopped_ones_is_not(page, site, ada):
    expiring, stopping = ada.create(alias="expiring"), ada.create()
    visit(page, ada, expiring)
    run(page, "'my only copy'")
    draft(page, "half a thought")
    choose(page, stopping)
    run(page, "'throwaway'")
    ada.http.delete(expiring)
    stop(page)
    expect(page.locator("#kernels li")).to_have_count(0)
    page.reload()
    page.get_by_text("Cells of kernels that have gone").click()
    expect(page.locator("#ended a")).to_have_text(["expiring"])
    page.locator("#ended a").click()
    expect(page.locator(".output")).to_have_text("'my only copy'")
    assert editor(page) == "half a thought"
    looks(page, "ended")
    press(page, "Forget it")
    press(page, "Forget its cells")
    expect(page.get_by_text("No kernels yet")).to_be_visible()
    assert [kept_for(page, site, kernel) for kernel in (expiring, stopping)] == [([], "")] * 2


def test_a_stopped_kernels_cells_go_though_the_page_never_hears_the_answer(page, site, ada):
    visit(page, ada, kernel := ada.create())
    run(page, "'throwaway'")
    page.route(f"**{kernel}", for_method("DELETE", lambda route: None))
    stop(page)
    ada.http.delete(kernel)
    assert kept_for(page, site, kernel) == ([], "")


def test_a_stopped_kernels_draft_is_not_stored_again_by_the_tab_that_had_it(page, site, ada):
    visit(page, ada, kernel := ada.create())
    run(page, "'throwaway'")
    visit(other := page.context.new_page(), ada)
    expect(page.get_by_text("open in another tab")).to_be_visible()
    draft(other, "half a thought")
    other.route("**/api/kernels**", lambda route: route.abort())  # so that it is the last to hear
    stop(page)
    expect(page.get_by_text("No kernels yet")).to_be_visible()
    other.unroute_all()
    expect(other.get_by_text("This kernel has been stopped")).to_be_visible()
    assert kept_for(page, site, kernel) == ([], "")
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("({...localStorage})") == {}


@pytest.mark.parametrize("how", ["is refused", "is lost, and work goes on"])
def test_cells_stay_after_a_stop_that(page, site, ada, how):
    def fail(route):
        if how == "is refused":
            route.fulfill(status=403, json={"message": "Not now."})
        else:
            route.abort()

    visit(page, ada, kernel := ada.create())
    run(page, "'my only copy'")
    page.route(f"**{kernel}", for_method("DELETE", fail))
    stop(page)
    expect(page.locator("#stop")).not_to_have_attribute("aria-busy", "true")
    draft(page, typed := "" if how == "is refused" else "more")
    ada.http.delete(kernel)
    assert kept_for(page, site, kernel) == (["'my only copy'"], typed)


def test_nothing_can_be_typed_until_the_chosen_kernels_draft_has_been_read(page, ada):
    first, second = ada.create(), ada.create()
    visit(page, ada, first)
    draft(page, "for the first")
    page.evaluate(HOLD_STORAGE)
    choose(page, second)
    page.locator(".composer .CodeMirror").click(force=True)
    page.keyboard.type("too soon")
    assert editor(page) == ""
    page.evaluate("isHeld = false")
    expect(run(page, "2")).to_have_text("2")
    choose(page, first)
    expect(page.locator(".composer")).to_contain_text("for the first")


def test_cells_stay_for_thirty_days_after_their_kernel_is_seen_to_have_gone(page, site, ada):
    def return_after(days):
        page.clock.set_system_time(datetime.datetime.now(datetime.UTC) + datetime.timedelta(days))
        page.goto(f"{site.url}/#kernel={other[13:]}")
        reload(page)
        expect(page.locator("#kernel-name button")).to_have_text("other")
        return page.locator("#ended a").all_text_contents()

    other = ada.create(alias="other")
    visit(page, ada, old := ada.create(alias="old"))
    run(page, "'my only copy'")
    assert return_after(0) == []  # so that it is last saved today
    ada.http.delete(old)
    assert [return_after(days) for days in (90, 119, 121, 90)] == [["old"], ["old"], [], []]


def test_a_dropped_file_is_uploaded_and_a_dropped_folder_is_refused(page, ada, tmp_path):
    def drop(path):
        devtools = page.context.new_cdp_session(page)
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        for step in ("dragEnter", "dragOver", "drop"):
            devtools.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 400, "data": data})

    write_files(tmp_path, {"tables/a.csv": "1,2"})
    visit(page, ada, kernel := ada.create())
    drop(tmp_path / "tables")
    expect(page.locator("#problem")).to_contain_text("tables is a folder")
    drop(tmp_path / "tables/a.csv")
    expect(page.get_by_title("Download a.csv")).to_contain_text("3 B")
    assert [entry["name"] for entry in ada.http.get(f"{kernel}/files/").json()] == ["a.csv"]


def test_a_slow_fork_does_not_take_the_page_from_one_who_has_moved_on(page, ada):
    parent, other = ada.create(), ada.create()
    visit(page, ada, parent)
    held = []
    page.route("**/fork", lambda route: held.append(route))
    with page.expect_request("**/fork"):
        press(page, "Fork")
    choose(page, other)
    held[0].continue_()
    expect(page.locator("#fork")).not_to_have_attribute("aria-busy", "true")
    expect(page.locator("#kernels li")).to_have_count(3)
    assert page.url.endswith(other[13:])


def test_a_kernel_that_is_asked_for_while_cells_are_being_read_is_opened(page, ada):
    first, second = ada.create(), ada.create()
    visit(page, ada, second)
    run(page, "1")
    page.evaluate(HOLD_STORAGE)
    choose(page, first)
    held = []
    page.route("**/api/kernels", for_method("POST", held.append))
    with page.expect_request(lambda request: request.method == "POST"):
        press(page, "New kernel")
    page.evaluate("isHeld = false")
    expect(page.locator("#kernel:not([inert])")).to_be_visible()
    held[0].continue_()
    expect(page.locator("#kernels li")).to_have_count(3)
    expect(page.locator("#kernels a").first).to_have_attribute("aria-current", "true")


def test_a_slow_stop_does_not_take_the_cursor_from_one_who_has_moved_on(page, ada):
    stopping, other = ada.create(), ada.create()
    visit(page, ada, stopping)
    held = []
    page.route(f"**{stopping}", for_method("DELETE", held.append))
    stop(page)
    choose(page, other)
    draft(page, "one")
    held[0].continue_()
    expect(page.locator("#stop")).not_to_have_attribute("aria-busy", "true")
    page.keyboard.type(" two")
    assert editor(page) == "one two"


def test_a_reload_leaves_a_paused_cell_paused_and_loses_no_line_of_its_threads(page, ada):
    visit(page, ada, kernel := ada.create())
    cell = enter(page, THREADED)
    expect(cell.locator(".output")).to_have_text("early")
    press(page, "Suspend")
    for _ in ("before", "after"):
        expect(cell.locator(".status")).to_contain_text("Paused")
        page.reload()
    wait_for(lambda: ada.http.get(kernel).json()["connections"] == 1)
    expect(page.locator("#files-note")).to_contain_text("asleep")
    assert ada.state(kernel) == "suspended"
    press(page, "Resume")
    expect(cell.locator(".status")).to_have_text("Running…")
    ada.http.put(f"{kernel}/files/stop")
    expect(cell.locator(".status")).to_contain_text("[1]")
    ada.http.put(f"{kernel}/files/later")
    expect(cell.locator(".output")).to_have_text("early late")


@pytest.mark.parametrize("tab", ["the same", "another"])
def test_a_kernels_own_token_is_shown_no_cells_of_its_owners(page, site, ada, tab):
    private, shared = ada.create(), ada.create()
    visit(page, ada, private)
    run(page, "'hush-hush'")
    token = ada.http.post(f"{shared}/tokens", json={}).json()["token"]
    if tab == "another":
        page.reload()
        expect(page.locator(".output")).to_have_text("'hush-hush'")  # so it has been saved
        page = page.context.new_page()
    page.goto(f"{site.url}/#token={token}")
    expect(page.locator("#kernels li")).to_have_count(1)
    page.evaluate("id => location.hash = `kernel=${id}`", private[13:])
    expect(page.locator("#kernel:not([inert]) #gone")).to_be_visible()
    assert ("hush" in page.content(), page.locator("#ended a").count()) == (False, 0)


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
    run(page, "!mkdir real && touch real/inner && ln -s real link")
    page.get_by_role("button", name="link", exact=True).click()
    expect(page.locator("#folder")).to_have_text("link/")
    expect(page.get_by_title("Download inner")).to_be_visible()
    ada.http.patch(kernel, json={"idle_suspend": 3}).raise_for_status()
    expect(page.locator("#files-note")).to_contain_text("asleep")
    expect(page.locator("#kernel-name .state")).to_have_text("suspended")

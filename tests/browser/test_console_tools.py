"""The console reaches what the product can do, finds one kernel among many, and works by keyboard."""

import concurrent.futures
import os

import pytest
from consoles import draft, looks, press, run, visit
from playwright.sync_api import expect

import fake
from fake.index import Index
from gateways import Gateway
from helpers import write_files
from warmcell import Catalog
from warmcell.image import images
from warmcell.image.recipe import Recipe


@pytest.fixture(scope="module")
def gateway(template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    flags = "--owner-max-kernels=20", "--egress-allow=api.example.com"  # which no test here connects to
    flags += ("--base-path=/warmcell",)
    with (
        Index(tmp_path_factory.mktemp("index")) as index,
        Gateway(folder, *flags, launch={"env": os.environ | index.env}) as running,
    ):
        index.add("shout", "1.0")
        yield running


def fill(page, label, text):
    page.locator("dialog").last.get_by_label(label).fill(text)
    page.keyboard.press("Enter")


def test_checkpoints_states_datasets_and_names(page, gateway, errors, tmp_path):
    ada = gateway.owner("ada")
    write_files(tmp_path, {"in/a.txt": "from a dataset"})
    Catalog(url=ada.url, token=ada.token).add_dataset("sales", tmp_path / "in")
    visit(page, ada, ada.create(allow=["api.example.com"]))
    page.locator("#kernel-name button").click()
    page.get_by_label("Labels").fill("team")
    fill(page, "Name", "<b>first</b>")
    expect(page.locator("dialog [role=alert]")).to_contain_text("needs a key, an = and a value")
    page.get_by_label("Labels").fill("team = a=b")
    press(page, "Save")
    expect(page.locator("#kernels a")).to_contain_text("<b>first</b>")
    expect(page.locator("#about code")).to_have_text("team=a=b")

    run(page, "x = 1")
    press(page, "Checkpoints")
    fill(page, "A new checkpoint's name", "one")
    expect(page.get_by_role("cell", name="one", exact=True)).to_be_visible()
    looks(page, "checkpoints")
    press(page, "Close")
    run(page, "x = 2")
    press(page, "Checkpoints")
    press(page, "Roll back")
    page.locator("dialog").last.get_by_role("button", name="Roll back").click()
    expect(page.locator("dialog")).to_have_count(0)
    expect(run(page, "x")).to_have_text("1")

    press(page, "Doors and details")
    expect(page.get_by_role("cell", name="api.example.com")).to_be_visible()
    looks(page, "details")
    page.keyboard.press("Escape")
    press(page, "Save a state")
    fill(page, "The state's name", "loaded")
    expect(page.locator("dialog")).to_contain_text("Saved loaded")
    press(page, "Close")

    press(page, "New kernel with options")
    page.get_by_label("Start from").select_option(label="The saved state loaded")
    page.get_by_label("sales").check()
    fill(page, "Name", "<b>first</b>")
    expect(page.locator("dialog [role=alert]")).to_contain_text("already have a kernel named")
    looks(page, "new")
    fill(page, "Name", "second")
    expect(page.locator("#kernel-name button")).to_have_text("second")
    expect(run(page, "x, open('/data/sales/a.txt').read()")).to_have_text("(1, 'from a dataset')")
    expect(page.get_by_role("button", name="Usage")).to_be_hidden()

    visit(page, gateway)
    press(page, "Usage")
    expect(page.get_by_role("row", name="ada")).to_contain_text("2 of 20")
    looks(page, "usage")
    for kernel in ada.http.get("/api/kernels").json():
        ada.http.delete(f"/api/kernels/{kernel['id']}")


def test_an_install_a_terminal_and_a_preview(page, gateway, errors):
    with gateway.kernel() as kernel:
        visit(page, gateway, kernel)
        press(page, "Install")
        fill(page, "Python packages", "shout")
        expect(page.locator("dialog")).to_contain_text("Installed")
        press(page, "Close")
        expect(run(page, "import shout; shout.__name__")).to_have_text("'shout'")

        screen = page.frame_locator("dialog iframe").locator(".xterm-rows")
        for command, answer in (
            ("n=6; python3 -u -m http.server 8000 & ", "Serving HTTP"),
            ("echo $((n * 7))!", "42!"),
        ):
            press(page, "Terminal")  # the second time, it is the same shell
            expect(screen).to_contain_text("$")
            screen.click(force=True)
            page.keyboard.type(command + "\n")
            expect(screen).to_contain_text(answer)
            page.shoot("terminal")
            page.keyboard.press("Shift+Tab")
            assert page.evaluate("document.activeElement.localName") != "iframe"
            press(page, "Close")

        press(page, "Preview a port")
        press(page, "Make a link")
        with page.context.expect_page() as opened:
            page.locator("dialog a").click()
        expect(opened.value.get_by_role("heading")).to_contain_text("Directory listing")


def test_one_kernel_is_found_among_a_thousand_by_keyboard_and_on_a_phone(page, errors, gateway, tmp_path):
    """They are the fake backend's."""
    real = gateway
    launch = {"env": os.environ | {"WARMCELL_HOME": str(tmp_path / "home")}}
    images.remember(tmp_path / "home", Recipe(name="maps"))

    def from_a_real_gateway(route):  # the fake's has no tools, and so no editor
        route.fulfill(response=route.fetch(url=f"{real.url}/static/{route.request.url.rpartition('/')[2]}"))

    page.route("**/static/*", from_a_real_gateway)
    with Gateway(
        tmp_path, "--max-running=0", "--sizes=512", "--max-kernels=1001", program=fake.WARMCELL, launch=launch
    ) as gateway:

        def make(number):
            return gateway.create(alias=f"job-{number}", labels={"team": f"t{number % 10}"})

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            kernels = list(pool.map(make, range(1000)))
        gateway.http.post(f"{kernels[17]}/suspend")
        visit(page, gateway)
        rows = page.locator("#kernels li:not([hidden])")
        expect(rows).to_have_count(1000)
        page.get_by_role("searchbox").fill("TEAM=t7 job-")
        expect(rows).to_have_count(100)
        looks(page, "many")
        page.get_by_label("Which kernels").select_option("asleep")
        page.get_by_role("searchbox").press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator("#kernel-name button")).to_have_text("job-17")

        page.set_viewport_size({"width": 375, "height": 700})
        page.reload()
        expect(page.locator("#kernels [aria-current]")).to_be_in_viewport(ratio=1)
        draft(page, "x = 1")
        page.keyboard.press("Shift+Tab")
        expect(page.get_by_role("button", name="Download notebook")).to_be_focused()

        press(page, "New kernel with options")
        page.get_by_label("Start from").select_option(label="The image maps")
        page.get_by_label("Size").select_option(index=1)
        fill(page, "Name", "small")
        expect(page.locator("#kernel-name button")).to_have_text("small")
        made = gateway.http.get("/api/kernels?alias=small").json()[0]["warmcell"]
        assert (made["image"], made["size"]["memory_mib"]) == ("maps", 512)
        gateway.kill()  # so that it need not suspend them all

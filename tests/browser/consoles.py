"""What a person does at the console."""

from playwright.sync_api import expect


def visit(page, server, kernel=None):
    page.goto(f"{server.url}/#token={server.token}")
    if kernel:
        choose(page, kernel)


def choose(page, kernel):
    page.locator(f"#kernels a[href$='{kernel[13:]}']").click()
    expect(page.locator("#kernels [aria-current]")).to_have_attribute("href", f"#kernel={kernel[13:]}")


def press(page, name):
    """Click a button once its last action is over. It ignores clicks until then, whatever a poll shows."""
    page.get_by_role("button", name=name, exact=True).and_(page.locator(":not([aria-busy])")).click()


def stop(page):
    press(page, "Stop")
    with page.expect_request(lambda request: request.method == "DELETE"):
        press(page, "Stop it")


def draft(page, code):
    page.locator(".composer .CodeMirror").click()
    page.keyboard.insert_text(code)


def enter(page, code):
    draft(page, code)
    place = page.locator(".cell").count()
    page.keyboard.press("Shift+Enter")
    return page.locator(".cell").nth(place)


def run(page, code):
    expect((cell := enter(page, code)).locator(".status")).to_contain_text("[")
    return cell.locator(".output")


def looks(page, name):
    """Screenshots in light, dark and narrow, at which nothing may be wider than a phone."""
    page.shoot(name)
    page.emulate_media(color_scheme="dark")
    page.shoot(f"{name}-dark")
    page.emulate_media(color_scheme="light")
    before = page.viewport_size
    page.set_viewport_size({"width": 375, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.shoot(f"{name}-narrow")
    page.set_viewport_size(before)

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import DEADLINE

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture
def page(request, tmp_path):
    """Chromium, which reaches only loopback. Set SCREENSHOTS to a folder to keep what `shoot` takes."""
    with sync_playwright() as playwright:
        arguments = [
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost",
        ]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        options = getattr(request, "param", {})
        opened = browser.new_context(viewport={"width": 1280, "height": 820}, **options).new_page()
        opened.set_default_timeout(DEADLINE * 1000)
        folder = Path(os.environ.get("SCREENSHOTS", tmp_path))
        opened.shoot = lambda name: opened.screenshot(path=folder / f"{name}.png")
        yield opened
        opened.shoot(request.node.name)
        browser.close()


@pytest.fixture
def errors(page):
    """A test that has this fails if a script of the page's does."""
    found = []
    page.on("pageerror", lambda error: found.append(error))
    yield found
    assert found == []

"""A Chromium tab that reaches only this machine."""

import contextlib
import re
import shutil

# MLflow's assistant would have its server look for other services.
FOREIGN = re.compile(r"^https?://(?!127\.0\.0\.1)|api/.*assistant")


@contextlib.contextmanager
def local_page(width, height, flags=()):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.route(FOREIGN, lambda route: route.abort())
        yield page

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 120_000
"""It only stops a hang."""


@pytest.fixture
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A page of a phone's width. A script error, a policy violation or an outside request fails."""
    problems = []

    def check_message(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    def check_request(request):
        if not request.url.startswith("http://127.0.0.1:"):
            problems.append(request.url)

    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", check_message)
        page.on("request", check_request)
        yield page
    assert problems == []

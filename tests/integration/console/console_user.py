"""The steps and checks that the console's browser tests share."""

import time

from playwright.sync_api import expect

from orchestrator.serving.api_keys import ApiKeyStore


def create_key(state_directory, name, role):
    with ApiKeyStore(state_directory) as key_store:
        return key_store.create_key(name, role, time.time())


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    follow_link(page.get_by_role("button", name="Log in"))


def follow_link(link):
    """Click `link`, and wait until the next page's script handles its buttons."""
    with link.page.expect_navigation():
        link.click()


def check_page(page, heading):
    """Check that the page has `heading`, shows the markup in names as text, and fits its width."""
    expect(page.locator("h1")).to_have_text(heading)
    assert page.locator("marquee, body script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]

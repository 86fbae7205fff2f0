"""The docs' links resolve, and the generated page is current."""

import re

import pytest

from benchmarks.processes import CHECKOUT
from ugp.cli.reference import format_reference

PAGES = [*CHECKOUT.glob("*.md"), *sorted(CHECKOUT.glob("docs/*.md"))]


def test_the_settings_reference_matches_the_schema():
    assert (CHECKOUT / "docs" / "settings.md").read_text() == format_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
        assert not anchor or anchor in anchors, f"{name}#{anchor}"

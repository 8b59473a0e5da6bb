"""The manual's pages, and their blocks of code."""

import re

from tests.docs.source import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)


def blocks(page):
    """Returns each block's language and code."""
    return BLOCK.findall((ROOT / page).read_text())

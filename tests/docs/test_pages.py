"""The manual's links, and the commands that no other test runs."""

import re
import shlex

from logprobe.cli import create_parser
from tests.docs.pages import BLOCK, PAGES, blocks
from tests.docs.source import ROOT


def prose(path):
    return BLOCK.sub("", path.read_text())


def anchors(path):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in [ROOT / name for name in (*PAGES, "CHANGELOG.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[\w-]+\.md)", prose(ROOT / "README.md"))
    assert {"README.md", *linked} == set(PAGES)


def test_every_command_has_real_flags():
    scripts = [code for page in PAGES for language, code in blocks(page) if language == "sh"]
    text = "".join(scripts).replace("\\\n", "")
    commands = re.findall(r"^logprobe ((?:serve|score|compare) .*)", text, re.MULTILINE)
    assert {command.split()[0] for command in commands} == {"serve", "score", "compare"}
    for command in commands:
        create_parser().parse_args(shlex.split(command, comments=True))

"""The manual's links, and the commands that no other test runs."""

import re
import shlex

from logprobe.cli import create_parser
from tests.docs.pages import BLOCK, PAGES, blocks
from tests.docs.source import ROOT


def prose(path):
    return BLOCK.sub("", path.read_text())


def test_every_link_leads_to_a_file():
    for page in [ROOT / name for name in PAGES]:
        for file in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose(page)):
            assert (page.parent / file).exists(), (page, file)


def test_every_command_has_real_flags():
    scripts = [code for page in PAGES for language, code in blocks(page) if language == "sh"]
    text = "".join(scripts).replace("\\\n", "")
    commands = re.findall(r"^logprobe ((?:serve|score|compare) .*)", text, re.MULTILINE)
    assert {command.split()[0] for command in commands} == {"serve", "score", "compare"}
    for command in commands:
        create_parser().parse_args(shlex.split(command, comments=True))

"""Reads the manual's code for the tests that run it. No test depends on the manual's prose."""

import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parents[2] / "docs"
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_FENCED_OR_HEADING = re.compile(rf"{_FENCED.pattern}|^#+ ([^\n]*)", _FENCED.flags)


class Block(NamedTuple):
    language: str
    code: str
    heading: str  # the nearest one above it


def blocks(page):
    """Return the fenced code blocks of a page of docs/, in order."""
    found, heading = [], ""
    for language, code, title in _FENCED_OR_HEADING.findall((DOCS / page).read_text()):
        if title:
            heading = title
        else:
            found.append(Block(language, code, heading))
    return found


def code_blocks(page, language, *headings):
    """Return the code of a page's blocks in one language, under any of `headings` if given."""
    found = [
        block.code
        for block in blocks(page)
        if block.language == language and (not headings or block.heading in headings)
    ]
    assert found, f"docs/{page} has no {language} block under {headings or 'any heading'}"
    return found


def block_starting(page, language, start):
    """Return the one block of a page that starts with that text."""
    [block] = [code for code in code_blocks(page, language) if code.startswith(start)]
    return block


def acl_rules(system):
    """Return the Redis ACL rules on a system's page, by the comment above each line of them."""
    block = block_starting(f"systems/{system}.md", "text", "# Read\n")
    return dict(re.findall(r"^# (.*)\n([^#\n].*)", block, re.MULTILINE))


def example_jobs(page, *headings):
    """Return each `v1 CALL -> OUTCOME` in the text blocks there, as (version, call, outcome)."""
    text = "".join(code_blocks(page, "text", *headings))
    return re.findall(r"^v(\d) (.+?)\s+-> (.+)", text, re.MULTILINE)


def has_identifier(page, name):
    """Return whether the page has `name` as inline code, wherever and however it explains it."""
    return f"`{name}`" in (DOCS / page).read_text()

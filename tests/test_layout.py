"""The docs name only files that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_that_the_docs_name_is_there():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        named = re.findall(
            r"`((?:scheduler|workloads|iq_console|tests)/[\w/.]+)`", page.read_text()
        )
        assert [name for name in named if not (ROOT / name).exists()] == [], page

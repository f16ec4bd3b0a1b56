"""The shape of the source, where the import check cannot see it."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [
    p for name in ("scheduler", "workloads", "iq_console") for p in (ROOT / name).rglob("*.py")
]


def test_no_name_of_a_type_means_two_things():
    names = Counter()
    for path in SOURCES:
        for node in ast.parse(path.read_text()).body:
            target = node.targets[0] if isinstance(node, ast.Assign) else node
            name = getattr(target, "id", getattr(target, "name", ""))
            names[name] += bool(re.fullmatch(r"[A-Z]\w*[a-z]\w*", name))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_file_that_the_docs_name_is_there():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        named = re.findall(
            r"`((?:scheduler|workloads|iq_console|tests)/[\w/.]+)`", page.read_text()
        )
        assert [name for name in named if not (ROOT / name).exists()] == [], page

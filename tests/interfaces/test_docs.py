import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def test_the_list_of_operators_is_current():
    pytest.importorskip("torch")
    writer = runpy.run_path(str(DOCS / "operators.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run: python docs/operators.py"


def test_the_walkthrough_shows_real_dumps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (DOCS / "walkthrough.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    listings = re.findall(r"```text\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(listings) == 6
    for name, listing in listings:
        (path,) = Path("dump").glob(f"*{name}")
        for part in re.split(r" *\.\.\.\n", listing):
            assert part in path.read_text(), name

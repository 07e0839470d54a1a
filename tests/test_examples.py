"""Each example runs offline."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHOWS = {
    "agent": r"claude-sonnet-5-5 +4 .* 7\d\.\d%",
    "append_only": r"Mumbai +read \d,\d{3} of",
    "batch": r"with langcache: +\$0\.0",
    "audit": r"system_changed at system\[0\], character 16 \(looks like a timestamp\)",
    "chain": r"claude-sonnet-5-5 +8 .* 7\d\.\d%",
    "compaction": r"summary +read +\d\d,\d{3}(.*\n)+.*Page 3 gives the code 21",
    "fallback": r"gpt-5.6-sol +\$",
    "graph": r"Thread two\n(.*\n)+gpt-5.6-sol +2 .* 100\.0%",
    "keep_alive": r"\(ping\) +1 ",
    "plain_agent": r"simulated reply",
    "node": r"claude-sonnet-5-5 +4 .* 7\d\.\d%",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_shows_what_it_says(path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(SHOWS[path.stem], capsys.readouterr().out)

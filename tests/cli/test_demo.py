import logging
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from langcache.cli import main

README = Path(__file__).parents[2] / "README.md"


@pytest.fixture(autouse=True)
def restore_logging():
    yield
    logging.getLogger("langcache").setLevel(logging.NOTSET)


def test_the_demo_saves_on_two_kinds_of_application_and_ties_on_the_third_as_the_readme_shows():
    output = CliRunner().invoke(main, ["demo"]).output
    assert output.startswith("Simulated")
    changing, long, fixed = (
        [float(usd) for usd in re.findall(r"\$(\S+)", line)]
        for line in output.splitlines()
        if line.count("$") == 2
    )
    assert changing[0] > 2 * changing[1]
    assert long[0] > 1.5 * long[1]
    assert fixed[0] == fixed[1]
    assert max(map(len, output.splitlines())) <= 80
    assert f"$ langcache demo\n{output}```" in README.read_text(encoding="utf-8")


def test_a_live_demo_that_cannot_start_says_why():
    result = CliRunner().invoke(main, ["demo", "--model", "no-such-model"])
    assert result.exit_code == 1
    assert "Cannot run no-such-model" in result.output

"""Tests of the code in the README and the manual. The docs build runs the gallery."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CODE_BY_PAGE = {
    page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, code in CODE_BY_PAGE.items() if code])
def test_page_code_runs_and_prints(page, tmp_path, capfd):
    script = tmp_path / "page.py"
    script.write_text(CODE_BY_PAGE[page], "utf-8")
    if "__main__" in CODE_BY_PAGE[page]:  # the code spawns subprocesses
        subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    else:
        runpy.run_path(script)
    assert capfd.readouterr().out


def test_readme_picture_shows_readme_data():
    gallery_script = (ROOT / "examples/plot_at_a_glance.py").read_text("utf-8")
    example = CODE_BY_PAGE["README.md"].partition("moons, _ = ")[2].partition("labels = ")[0]
    assert "np.vstack" in example
    assert example in gallery_script


def test_quickstart_drops_corrupted_rows_and_recovers_clusters(capsys):
    runpy.run_path(ROOT / "examples/quickstart.py")
    output = capsys.readouterr().out
    corrupted_rows, dropped_rows = re.findall(r"these rows: (.*)", output)
    assert dropped_rows == corrupted_rows
    assert "K = 3" in output
    unfiltered_ari, filtered_ari = map(
        float, re.findall(r"(?:alone|filter) +(\S+)$", output, re.MULTILINE)
    )
    assert unfiltered_ari < 0.5
    assert filtered_ari > 0.75


def test_print_table_raises_without_output_on_empty_or_failing_rows(capsys):
    print_table = runpy.run_path(ROOT / "examples/benchmarks/_harness.py")["print_table"]
    with pytest.raises(RuntimeError, match="no rows"):
        print_table("Empty", ["a"], iter([]))
    with pytest.raises(ZeroDivisionError):
        print_table("Broken", ["a"], ([1 / n] for n in (1, 0)))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_manual_has_no_empty_table(page):
    assert not re.search(r"^\|[-|]+\|\n(?!\|)", page.read_text("utf-8"), re.MULTILINE)

"""The code in the README and the docs runs, and their links lead somewhere.

A block that cannot run has `<!-- not run: the reason -->` on the line above it.
"""

import re
import shutil
import textwrap
import warnings

import pytest

import abreast
import docs_prelude
from harness import ROOT, launch, own_lines

PAGES = sorted([*ROOT.glob("*.md"), ROOT / "examples/README.md", *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"(<!-- not run: .+? -->\s*?)?^ *```python\n((?s:.*?))^ *```$", re.MULTILINE)


def blocks():
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if not block[1]:
                above = text.count("\n", 0, block.start(2))
                code = "\n" * above + textwrap.dedent(block[2])  # Errors then name the page's line.
                yield pytest.param(page, code, id=f"{page.name}:{above}")


def run_block(page, code):
    warnings.simplefilter("error", abreast.AbreastWarning)
    exec(compile(code, page, "exec"), docs_prelude.names(code))


@pytest.mark.parametrize(("page", "code"), list(blocks()))
def test_the_code_runs_without_a_warning(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "abreast.launch(" in code:
        monkeypatch.setattr(abreast, "launch", launch)
        exec(compile(code, page, "exec"), {"abreast": abreast})
    else:
        launch(run_block, page, code, n=2)


def test_the_tutorial_ends_on_one_hash_through_a_kill(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial/first-run.md").read_text()
    plain, ours = (block[2].replace("200)", "6)") for block in BLOCK.finditer(page))
    kill = "    if epoch == 4: saver.wait(); import os; os.kill(os.getpid(), 9)\n    for batch in"

    def run(code, n):
        launch(exec, code, {}, n=n)
        return capfd.readouterr()

    expected = run(f"{plain}\n{ours}", n=1).out
    shutil.rmtree("runs")
    with pytest.raises(abreast.RankFailed, match="SIGKILL"):
        run(ours.replace("    for batch in", kill), n=3)
    resumed = run(ours, n=2)

    assert re.fullmatch(r"weights \w{16}\n", expected) and own_lines(resumed.out) == [expected[:-1]]
    assert "resuming at step 1" in resumed.err


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^:#()\s]*)(?:#([^()\s]+))?\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []

"""The README's and the tutorial's code runs and prints what it says; the package installs and runs the example."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, require

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def promised(text):
    return "".join(f"{line}\n" for line in re.findall(r"# prints (.*)", text))


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_code_prints_what_it_promises(page, script, start, write):
    checked = 0
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if name := re.match(r"# (\w+\.py)\n", code):
            write(name[1], code)
        elif language == "python":
            assert script(code).succeed() == promised(code)
            checked += 1
        else:
            for line in filter(promised, code.splitlines()):
                assert start(*shlex.split(line, comments=True)).succeed() == promised(line)
    assert checked


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_knapsack_example_finds_the_optimum(start):
    import random

    rng = random.Random(1)
    weights = [rng.randint(20, 400) for _ in range(44)]
    best = [0] * (sum(weights) // 2 + 1)  # by dynamic programming
    for weight in weights:
        best[weight:] = [max(without, rest + weight + 40) for without, rest in zip(best[weight:], best, strict=False)]
    assert f"worth {best[-1]};" in start("python", ROOT / "examples/knapsack/search.py").succeed()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["a wheel", "a git URL"])
def test_an_installed_copy_runs_the_example(source, tmp_path):
    def run(*command, cwd=tmp_path):
        finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    project = tmp_path / "project"
    shutil.copytree(ROOT / "pyqs", project / "pyqs", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE.txt":
        shutil.copy(ROOT / name, project)
    if source == "a wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = [require("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]:
            run(*git, *words, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-compile", requirement)
    shutil.rmtree(project)
    shutil.copytree(ROOT / "examples" / "simple", tmp_path / "simple")
    assert run(tmp_path / "env/bin/pyqs-execute", "simple/execute.py", "--port", "0") == "Result is 32\n"

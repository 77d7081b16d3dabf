"""The code blocks, commands and links of README.md and docs/."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tar_ext.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]
COMMAND_PATTERN = re.compile(r"(?m)^(?:tar-ext|torchrun .* tar_ext) ((?:train|compare) .*)")
COMMANDS = [command for page in PAGES for command in COMMAND_PATTERN.findall(page.read_text())]


def get_page_id(page):
    return page.name


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def get_local_links(page):
    """Returns the target path and the anchor, which may be empty, of each relative link."""
    links = []
    for url in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = url.partition("#")
        links.append(((page.parent / path).resolve() if path else page, anchor))
    return links


def get_anchors(page):
    """Returns the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def write_input_files():
    """Writes the files that the documented commands name to the working directory."""
    pairs = [(user, (user + offset) % 30) for user in range(40) for offset in range(10)]
    pair_lines = [f"{user},{item}" for user, item in pairs]
    lines_by_path = {
        "edges.csv": ["source,target", *pair_lines],
        "nodes.csv": [
            "id,label,year",
            *(f"{node},{node % 2},{2000 + node // 8}" for node in range(40)),
        ],
        "clicks.csv": ["user,item", *pair_lines],
        "people.csv": ["user,age", *(f"{user},{20 + user}" for user in range(40))],
        "ml-100k/u.data": [f"{user}\t{item}\t4\t{item}" for user, item in pairs],
        "ml-100k/u.user": [f"{user}|{20 + user}|{'MF'[user % 2]}" for user in range(40)],
    }
    Path("ml-100k").mkdir()
    for path, lines in lines_by_path.items():
        Path(path).write_text("\n".join(lines))


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=get_page_id)
def test_python_blocks_run_without_exception(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("command", COMMANDS)
def test_documented_command_writes_results(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input_files()
    if "ml-100k" in command:
        monkeypatch.setenv("TAR_EXT_DATA", str(tmp_path))
    # The last occurrence of an option applies, so these shorten the documented run.
    overrides = ["--epochs=1", "--seeds=1", "--hidden=8", "--no-download", "--json"]
    if command.startswith("compare"):
        overrides.append("--trials=2")
    result = CliRunner().invoke(app, [*command.split(), *overrides])
    if "Raw files are missing" in str(result.exception):
        pytest.skip("TAR_EXT_DATA lacks these files")
    assert result.exit_code == 0, result.exception
    assert any(Path(json.loads(result.stdout)["folder"]).glob("*.json"))


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_exist(page):
    assert [path for path, _ in get_local_links(page) if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_anchors_exist(page):
    broken_links = [
        f"{path.name}#{anchor}"
        for path, anchor in get_local_links(page)
        if anchor and anchor not in get_anchors(path)
    ]
    assert broken_links == []


def test_every_example_is_linked():
    linked_paths = {path for page in PAGES for path, _ in get_local_links(page)}
    assert {path.resolve() for path in ROOT.glob("examples/*.py")} <= linked_paths

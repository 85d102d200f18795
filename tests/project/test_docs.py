"""The manual's links lead somewhere, and its configs are valid."""

import re
from pathlib import Path

import pytest

from hostler.cli import parser
from hostler.config import load_settings
from hostler.dialects import DIALECTS
from hostler.web.listen import check_exposure

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": text
    for page in PAGES
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if not text.startswith("name: Local")  # that one is Continue's
}


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_config_is_valid(tmp_path, monkeypatch, name):
    text = EXAMPLES[name]
    for variable in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(variable, f"value-of-{variable}")
    (tmp_path / "c.yaml").write_text(f"defaults:\n  {text}" if text.startswith("args:") else text)
    settings = load_settings(tmp_path / "c.yaml")
    check_exposure(settings)
    assert settings.models or settings.servers or settings.defaults.args or settings.api_keys


def test_every_command_and_route_is_in_the_manual():
    commands = re.findall(r"^    (\w+)", parser().format_help(), re.MULTILINE)
    manual = (ROOT / "docs/configuration.md").read_text()
    assert len(commands) > 10
    assert [name for name in commands if f"`hostler {name}" not in manual] == []
    manual = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/dialects.md").read_text()
    paths = [path.replace(":path", "") for dialect in DIALECTS for path in (*dialect.routes, *dialect.views)]
    assert [
        path for path in paths if f"{path}`" not in manual and f"`{path.removeprefix('/api/')}`" not in manual
    ] == []

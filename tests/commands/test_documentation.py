"""The manual's Python runs, its commands parse, and its links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from drawn_photos import scene, shirt, shirt_mask

from metafit.pipelines.faults import FAULTS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page, bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bundle").symlink_to(bundle)
    for name, picture in {
        "me.jpg": scene(),
        "shirt.jpg": shirt(),
        "shirt_mask.png": shirt_mask(),
    }.items():
        picture.save(name)
    for example in blocks(ROOT / page, "python"):
        exec(example, {})
    assert Path("result.png").exists()


def test_the_commands_parse(monkeypatch):
    text = "".join(block for page in PAGES for block in blocks(page, "(?:ba)?sh")).replace(
        "\\\n", " "
    )
    commands = re.findall(r"^(?:\w+=\S+ )*metafit-(\w+) ([^\[\n]*)$", text, re.MULTILINE)
    assert len(commands) > 10
    for name, arguments in commands:
        module = importlib.import_module(f"metafit.cli.{name}")
        monkeypatch.setattr("metafit.cli.run._annotates", lambda engine: engine.name != "bundle")
        monkeypatch.setattr(module, "run_command", lambda *_: "parsed")
        assert module.main(shlex.split(arguments, comments=True)) == "parsed"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The authors' `weights`\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#the-authors-weights", "#here"]
    bad = ["gone.md", "other.md#here", "other.md#comment", "#the-authors-weights"]
    page = tmp_path / "page.md"
    page.write_text("## Here\n" + " ".join(f"[a link]({link})" for link in good + bad))
    assert list(broken_links(page)) == bad


def test_the_kubernetes_example_fits_its_schema():
    [example] = blocks(ROOT / "docs/deployment.md", "yaml")
    deployment, service = yaml.safe_load_all(example)
    for resource in (deployment, service):
        kubernetes_validate.validate(resource, "1.34", strict=True)
    deployment["spec"]["replica"] = 2
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, "1.34", strict=True)


def test_every_code_that_a_photo_can_get_is_documented():
    source = (ROOT / "src/metafit/serve/page/server.js").read_text()
    codes = set(re.findall(r"^  (\w+_\w+):", source, re.MULTILINE)) - {"file_gone", "no_answer"}
    codes -= {"no_https", "not_removed", "camera_refused", "camera_missing", "camera_failed"}
    assert set(FAULTS) < codes <= set(re.findall(r"`(\w+)`", (ROOT / "docs/server.md").read_text()))

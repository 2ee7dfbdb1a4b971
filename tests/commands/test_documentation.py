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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
    assert set(FAULTS) < codes <= set(re.findall(r"`(\w+)`", (ROOT / "docs/server.md").read_text()))

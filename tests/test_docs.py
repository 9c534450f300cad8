import re
import sys
import zipfile

from tests.support import DISTAFF, ROOT, finished, json_lines


def readme_block(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def test_the_config_reference_is_current():
    assert finished(sys.executable, ROOT / "docs/reference.py") == (0, (ROOT / "docs/config.md").read_text())


def test_the_readmes_environment_runs(tmp_path, tiny_folder):
    (tmp_path / "middle.py").write_text(readme_block("python"))
    (tmp_path / "middle.yaml").write_text(readme_block("yaml"))
    small = [f"model={tiny_folder}", "trainer.steps=1", "env.ensure_scores_are_not_same=false"]
    status, output = finished(
        DISTAFF, "run", "middle.yaml", *(f"--set={item}" for item in small), cwd=tmp_path
    )
    assert status == 0, output
    assert [line["eval/middle/errors"] for line in json_lines(tmp_path / "runs/middle/metrics.jsonl")] == [
        0,
        0,
    ]


def test_the_wheel_has_the_recipes_and_every_module(tmp_path):
    status, output = finished(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT
    )
    assert status == 0, output
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    modules = [path for package in ROOT.glob("*/__init__.py") for path in package.parent.rglob("*.py")]
    assert packed >= {str(path.relative_to(ROOT)) for path in [*modules, *ROOT.glob("configs/*.yaml")]}
    assert "configs/demo.yaml" in packed

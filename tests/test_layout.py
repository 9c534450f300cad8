"""The folder tree is the architecture: what may import what, and how large a folder may be."""

import ast
import graphlib
import sys
from collections import Counter

import pytest

from tests.support import ROOT, finished

MAY_IMPORT = {
    "envlib": set(),
    "environments": {"envlib", "modellib"},
    "modellib": {"envlib"},
    "server": {"envlib", "modellib"},
    "trainer": {"envlib", "modellib"},
    "distaff": {"envlib", "environments", "modellib", "server", "trainer"},
}
# From the top down. A part of a package imports only itself, and parts on later lines.
LAYERS = {
    "envlib": [
        "commands atropos",
        "env",
        "policy",
        "clients",
        "config",
        "storage data",
        "types",
        "runtime compat",
    ],
    "trainer": [
        "sft offline",
        "loop",
        "workers",
        "checkpoint weight_sync",
        "learner",
        "model objective",
        "batching optimizer api_client",
        "algorithms distributed monitoring early_stop teacher",
        "oom signals vllm_plugin",
    ],
    "server": ["viewer", "rollouts inference", "http"],
    "distaff": ["cli", "doctor api evaluate", "launcher", "environments convert export new sft_data"],
}
EXCEPTIONS = {
    ("envlib.env.base", "envlib.commands.cli"),  # every environment's file ends with `BaseEnv.cli()`
    ("envlib.policy.openai_proxy", "envlib.policy.policy"),  # for a type annotation
    ("envlib.atropos.managed", "envlib.atropos.server"),  # for a type annotation
}
MOST_FILES = 15

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in MAY_IMPORT
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(path):
    """Distaff's modules, wherever in the file they are imported."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {member if member in FILES else node.module for member in members}
    return {name for name in names if name.partition(".")[0] in {*MAY_IMPORT, "launcher"}}


ALL_IMPORTS = {(module, target) for module, path in FILES.items() for target in imports_of(path)}
IMPORTS = sorted(ALL_IMPORTS - EXCEPTIONS)


def test_each_exception_is_still_needed():
    assert EXCEPTIONS <= ALL_IMPORTS


def test_a_package_imports_only_what_it_may():
    pairs = {(module.partition(".")[0], target.partition(".")[0]) for module, target in IMPORTS}
    assert {(ours, theirs) for ours, theirs in pairs if theirs not in {ours, *MAY_IMPORT[ours]}} == set()


@pytest.mark.parametrize("package", LAYERS)
def test_a_part_imports_only_lower_parts(package):
    depths = {f"{package}.{part}": n for n, line in enumerate(LAYERS[package]) for part in line.split()}
    parts = {module: ".".join(module.split(".")[:2]) for module in FILES if module.startswith(f"{package}.")}
    assert set(parts.values()) == depths.keys()
    parts[package], depths[package] = package, -1  # a package's own exports are above all of its parts
    upward = [
        (module, target)
        for module, target in IMPORTS
        if {module, target} <= parts.keys() and parts[module] != parts[target]
        if depths[parts[module]] >= depths[parts[target]]
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    graph = {module: {target for source, target in IMPORTS if source == module} for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == FILES.keys()


def test_the_shipped_environments_use_only_what_envlib_exports():
    paths = [*(ROOT / "environments").rglob("[!_]*.py"), *(ROOT / "examples").glob("*.py")]
    assert {name for path in paths for name in imports_of(path) if name.startswith("envlib")} == {"envlib"}


def test_the_project_uses_no_old_module_path():
    paths = [*FILES.values(), *(ROOT / "benchmarks").rglob("*.py"), *(ROOT / "tests").rglob("*.py")]
    assert {(path.name, name) for path in paths for name in imports_of(path) - FILES.keys()} == set()


def test_no_folder_hides_a_subsystem():
    paths = [*FILES.values(), *(ROOT / "benchmarks").rglob("*.py")]
    counts = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_an_environment_and_the_api_load_neither_torch_nor_transformers():
    code = (
        "import sys, envlib, envlib.commands.cli, server.rollouts.api, distaff.launcher.run;"
        "import environments.longproc, environments.memagent, environments.punchline;"
        "import environments.dataset, environments.openenv, environments.reasoning_gym;"
        "import environments.textarena, environments.verifiers;"
        "print({'torch', 'transformers'} & sys.modules.keys())"
    )
    assert finished(sys.executable, "-c", code) == (0, "set()\n")

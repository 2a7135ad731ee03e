import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINE = ROOT / "engine" / "tensorctl_engine"

# A part of a package may import itself and the layers before its own.
LAYERS = {
    "tensorctl_engine": [
        {"core"},
        {"runtime"},
        {"backends", "io"},
        {"ops"},
        {"formats"},
        {"analysis", "check", "record"},
        {"__init__"},
    ],
    "tensorctl": [
        {"__init__"},
        {"options"},
        {"output"},
        {"commands"},
        {"completion", "help", "testing"},
        {"app"},
        {"main"},
        {"__main__"},
    ],
}
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts): path
    for package in (ENGINE, ROOT / "tensorctl")
    for path in sorted(package.rglob("*.py"))
}


def nodes_of(module):
    return ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8")))


def imports_of(module):
    """Our own modules by their names in MODULES, and others as they are written."""
    for node in nodes_of(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                base = getattr(node, "module", None)
                names = [f"{base}.{alias.name}", base] if base else [alias.name]
                files = (file for name in names for file in (name, f"{name}.__init__"))
                yield next((file for file in files if file in MODULES), names[0])


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_down_the_layers(module):
    package, part = module.split(".")[:2]
    (depth,) = (at for at, layer in enumerate(LAYERS[package]) if part in layer)
    allowed = {part}.union(*LAYERS[package][:depth])
    for name in imports_of(module):
        if name.startswith(f"{package}."):
            assert name.split(".")[1] in allowed, name


def test_no_import_goes_round_in_a_circle():
    graph = {module: set(imports_of(module)) - {module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(MODULES)


@pytest.mark.parametrize("module", [name for name in MODULES if "_engine." in name])
def test_the_engine_knows_no_command_line(module):
    for name in imports_of(module):
        package = name.partition(".")[0]
        assert package not in ("tensorctl", "typer", "tabulate", "tqdm")
        assert package not in ("cupy", "cupyx") or ".cuda." in module
    texts = [node.value for node in nodes_of(module) if isinstance(node, ast.Constant)]
    assert [text for text in texts if re.search(r"(?<![\w-])--(?!force)[a-z]", str(text))] == []


@pytest.mark.parametrize("layer", sorted(set().union(*LAYERS["tensorctl_engine"]) - {"__init__"}))
def test_each_layer_has_a_folder_of_tests_that_import_it_or_run_its_command(layer):
    tests = (path.read_text(encoding="utf-8") for path in (ROOT / "tests" / layer).rglob("*.py"))
    assert any(re.search(rf'tensorctl_engine\.{layer}\b|"{layer}"', text) for text in tests)


def test_only_one_module_imports_ml_dtypes():
    importers = [module for module in MODULES if "ml_dtypes" in imports_of(module)]
    assert importers == ["tensorctl_engine.core.dtypes"]


def test_each_recipe_for_adding_things_names_what_is_there():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    recipes = page.partition("## Adding things")[2].partition("## Checks")[0]

    def located(path):
        return (ROOT if path.startswith(("tensorctl/", "tests/", "tools/")) else ENGINE) / path

    for path in re.findall(r"`([\w.]+/[\w./]*)`", recipes):
        assert located(path).exists(), path
    tables = re.findall(r"`(\w+)` in `([\w./]+\.py)`", recipes)
    assert len(tables) > 10
    for name, path in tables:
        assert re.search(rf"^\s*{name}\b[^\n]*=", located(path).read_text("utf-8"), re.M), name

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINE = ROOT / "engine" / "tensorctl_engine"

# A part of the engine may import its own layer and those before it.
LAYERS = [
    {"core"},
    {"runtime"},
    {"backends", "io"},
    {"ops"},
    {"formats"},
    {"analysis"},
    {"check", "record"},
    {"__init__"},
]
LAYER_OF = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(ENGINE.rglob("*.py")), ids=lambda p: str(p.relative_to(ENGINE))
)
def test_the_engine_imports_one_way_and_knows_no_command_line(path):
    own = LAYER_OF[path.relative_to(ENGINE).parts[0].removesuffix(".py")]
    for name in imports_of(path):
        package, _, rest = name.partition(".")
        assert package not in ("tensorctl", "typer", "tabulate", "tqdm")
        assert package not in ("cupy", "cupyx") or "cuda" in path.parts
        if package == "tensorctl_engine":
            assert LAYER_OF[rest.partition(".")[0]] <= own, name


def test_views_and_output_import_no_command():
    for folder, barred in (("views", ("commands",)), ("output", ("commands", "views"))):
        for path in (ROOT / "tensorctl" / folder).glob("*.py"):
            prefixes = tuple(f"tensorctl.{name}" for name in barred)
            assert [name for name in imports_of(path) if name.startswith(prefixes)] == []

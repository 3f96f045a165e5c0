import ast
import re
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["deploy", "actors", "engine", "models", "kernels"]
HTTP = ("starlette", "fastapi", "ray.serve")


def imports_of(path):
    package = ".".join(["outrider", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    above = [f"outrider.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    forbidden = (*above, *HTTP, *([] if layer == "actors" else ["ray"]))
    found = [(path.name, name) for path in (ROOT / layer).rglob("*.py") for name in imports_of(path)]
    assert found
    assert [pair for pair in found if pair[1].startswith(forbidden)] == []


def test_the_options_import_nothing_else_from_the_engine():
    found = {name for path in (ROOT / "engine/config").rglob("*.py") for name in imports_of(path)}
    own = {name for name in found if name.startswith("outrider.engine.")}
    assert own and [name for name in own if not name.startswith("outrider.engine.config.")] == []


def test_no_two_modules_import_each_other():
    modules = {
        ".".join(["outrider", *path.relative_to(ROOT).with_suffix("").parts]): path
        for layer in LAYERS
        for path in (ROOT / layer).rglob("*.py")
    }
    graph = {}
    for module, path in modules.items():
        names = set(imports_of(path))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & modules.keys()
    assert any(graph.values())
    TopologicalSorter(graph).prepare()


def test_the_docs_name_only_files_and_headings_that_exist():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    texts = {page: re.sub(r"(?s)```.*?```", "", page.read_text()) for page in pages}
    anchors = {
        page: {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)}
        for page, text in texts.items()
    }
    missing = []
    for page, text in texts.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors[target]):
                missing.append((page.name, name, anchor))
        paths = re.findall(rf"`((?:{'|'.join(LAYERS)}|tests|benchmarks)/[\w./-]*)`", text)
        missing += [(page.name, path) for path in paths if not (ROOT / path).exists()]
    assert len(pages) > 10 and missing == []


def test_kernels_does_not_shadow_the_package_that_transformers_needs():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_roles_without_a_model_do_not_import_torch():
    roles = ["scheduling.scheduler", "verification.verifier", "drafting.role", "drafting.ngram", "transfer.role"]
    names = ["deploy.app", *(f"engine.{role}" for role in roles)]
    code = f"import sys, {', '.join(f'outrider.{name}' for name in names)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_the_package_imports_nothing_until_a_name_is_used():
    code = "import sys, outrider; sys.exit(any(name.startswith(('outrider.', 'pydantic')) for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_the_wheel_holds_every_source_file_and_yaml(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True, timeout=240)
    [wheel] = tmp_path.glob("*.whl")
    kinds = (".py", ".c", ".yaml", ".jinja")
    files = [path for layer in LAYERS for path in (ROOT / layer).rglob("*") if path.suffix in kinds]
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"outrider/{path.relative_to(ROOT)}" for path in (ROOT / "__init__.py", *files)}

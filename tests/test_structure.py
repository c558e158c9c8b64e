"""The order of imports between folders, and who may know what."""

import ast
import graphlib
import re
from pathlib import Path
from typing import get_args

import jaxconv
from jaxconv._lowerings.registry import LOWERINGS, LoweringName

ROOT = Path(jaxconv.__file__).parent
FOLDERS = ["_spec", "_arrays", "_lowerings", "_planner", "_primitive", "_windows", "_ops"]
FOLDERS += ["_swap", "compat"]
TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def files_where(found):
    return {path.as_posix() for path, tree in TREES.items() if found(path, tree)}


def test_a_folder_imports_only_from_those_below_it():
    assert {path.parts[0] for path in TREES} == {*FOLDERS, "__init__.py"}
    for path, tree in TREES.items():
        if path.parts[0] in FOLDERS:
            allowed = FOLDERS[: FOLDERS.index(path.parts[0]) + 1]
            for name in imports(tree):
                assert name[0] != "jaxconv" or (name[1:] and name[1] in allowed), (path, name)


def test_compat_only_translates():
    for path, tree in TREES.items():
        if path.parts[0] == "compat":
            folders = {name[1] for name in imports(tree) if name[0] == "jaxconv"}
            assert folders <= {"_spec", "_ops", "compat"}, path


def test_no_files_import_each_other_in_a_circle():
    modules = {("jaxconv", *path.with_suffix("").parts): tree for path, tree in TREES.items()}
    graph = {
        module: {(*name[:n],) for name in imports(tree) for n in (-1, None)} & modules.keys()
        for module, tree in modules.items()
    }
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # It raises an error that names the circle.


def test_a_filter_brings_no_padding_slices_or_rows_of_its_own():
    engine = {"padded", "extend", "slices", "blocks", "long_rows", "row_length"}
    for name in ("linear", "ranks", "extremes", "integers"):
        found = set().union(*imports(TREES[Path("_ops/filters", f"{name}.py")]))
        assert "Filter" in found and not found & engine


def test_a_type_checker_knows_every_lowering():
    assert {name for part in get_args(LoweringName) for name in get_args(part)} == LOWERINGS.keys()


def test_the_tests_mirror_the_folders():
    mirrored = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert mirrored == {folder.lstrip("_") for folder in FOLDERS}


def test_init_files_only_export():
    for path, tree in TREES.items():
        if path.name == "__init__.py":
            assert {type(node) for node in tree.body} <= {ast.Expr, ast.ImportFrom, ast.Assign}


def test_only_the_registry_and_the_rules_know_a_lowering():
    def names_one(path, tree):
        own = path.parts[1].removesuffix(".py") if path.parts[0] == "_lowerings" else None
        imported = {name[2] for name in imports(tree) if name[:2] == ["jaxconv", "_lowerings"]}
        quoted = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        # The public function and its operation are also called "im2col".
        quoted -= {"im2col"} if path.as_posix() in ("__init__.py", "_spec/problem.py") else set()
        quoted -= {"fft"} if path.stem in ("signal", "signals") else set()  # SciPy's method
        quoted -= {"reshape"} if path.name == "axis_rules.py" else set()  # JAX's primitive
        return (imported | quoted) & (LOWERINGS.keys() - {own})

    for name in files_where(names_one):
        assert re.fullmatch(r"_lowerings/registry.py|_planner/rules.py", name)


def test_only_the_primitives_use_the_interpreters_and_nothing_uses_internals():
    def using(module):
        return files_where(lambda _, tree: any(n[:2] == ["jax", module] for n in imports(tree)))

    assert {name.split("/")[0] for name in using("interpreters")} == {"_primitive"}
    assert not using("_src")


def test_one_file_holds_the_workarounds_for_a_version_of_jax():
    asking = files_where(lambda _, tree: "__version_info__" in ast.unparse(tree))
    assert asking == {"_arrays/workarounds.py"}


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = [node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)]
    assert sorted(names) == sorted(set(names))


def test_only_one_lowering_calls_the_convolution_of_xla():
    def calls(path, tree):
        called = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
        return any(name.endswith("lax.conv_general_dilated") for name in called)

    # `compat.lax` hands back the calls whose lengths or channels are symbolic.
    assert files_where(calls) == {"_lowerings/xla/passes.py", "_ops/general/parameters.py"}


def test_only_one_module_names_the_calls_into_onednn():
    naming = files_where(lambda _, tree: re.search("__onednn|ffi_call", ast.unparse(tree)))
    assert naming == {"_arrays/onednn.py"}


def test_the_docs_link_to_what_exists_and_list_every_public_name():
    project = Path(__file__).parent.parent
    for page in [project / "README.md", *project.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
                assert anchor in slugs, (page.name, path, anchor)
    text = "".join((project / f"docs/{page}.md").read_text() for page in ("api", "filters"))
    words = set(re.findall(r"\w+", text))
    modules = jaxconv, *(getattr(jaxconv.compat, name) for name in jaxconv.compat.__all__)
    assert {name for module in modules for name in module.__all__} <= words

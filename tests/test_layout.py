import ast
import subprocess
import sys

from helpers import PROJECT

import lihr_utils as lihr

PACKAGE = PROJECT / "lihr_utils"
LAYERS = [
    {"cli"},
    {"claims"},
    {"study"},
    {"profiles"},
    {"backends", "runs"},
    {"standalone", "symmetries"},
    {"curvature", "methods", "models", "tasks"},
    {path.stem for path in PACKAGE.glob("*.py")},
]
STRANGERS = {
    "curvature": {"tasks", "models", "methods"},
    "methods": {"tasks"},
    "tasks": {"methods"},
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "lihr_utils")


def test_imports_point_one_way():
    depth = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path in PACKAGE.rglob("*.py")
        if (part := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) != "__init__"
        for other in imported_parts(path)
        if depth[other] < depth[part] or other in STRANGERS.get(part, ())
    ]
    assert wrong == []


def test_the_import_that_every_worker_pays_for_loads_no_heavy_library():
    heavy = ["pandas", "matplotlib", "seaborn", "transformers", "IPython"]
    code = f"import sys, lihr_utils; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_public_name_has_help():
    members = [getattr(lihr.Study, name) for name in dir(lihr.Study) if name[0] != "_"]
    public = [getattr(lihr, name) for name in lihr.__all__]
    assert [each for each in [*public, *members] if not each.__doc__] == []

"""Import the file or module that MODEL names, as its author's own scripts would."""

import ast
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from gradckpt.errors import GradckptError

from .model_name import FORMS_HINT, ModelName
from .user_code import running_user_code


def import_source(model: ModelName) -> ModuleType:
    with running_user_code(f"importing {model.source}"):
        return _import_file(Path(os.path.abspath(model.file))) if model.file else _import_module(model.source)


@contextmanager
def as_own_script(model: ModelName) -> Iterator[None]:
    """Let a model's file parse an empty command line and change folder, without disturbing the command."""
    ours, sys.argv = sys.argv, [model.source]
    try:
        with chdir(os.getcwd()):
            yield
    finally:
        sys.argv = ours


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = f"pip install {error.name}" if error.name in ["timm", "torchvision"] else FORMS_HINT
        raise GradckptError(f"there is no module named {error.name}", hint=hint) from error


def _import_file(file: Path) -> ModuleType:
    root = _folder_above_packages(file)
    sys.path.insert(0, str(root))
    # Last, because a package's own modules (types.py, profile.py) must not hide Python's.
    sys.path += [str(file.parent), os.getcwd()]
    packages = file.parent.relative_to(root).parts
    if packages:
        package = importlib.import_module(".".join(packages))
        if file.stem == "__init__":
            return package
    name = ".".join([*packages, file.stem.replace(".", "_")])
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return sys.modules[name]
        name += "_"
    loader = SourceFileLoader(name, str(file))
    spec = spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    # Not exec_module: its cached bytecode misses an edit made within the same second.
    exec(loader.source_to_code(file.read_bytes(), str(file)), vars(module))
    return module


def _folder_above_packages(file: Path) -> Path:
    """Climb as far as the file's relative imports reach, which need no __init__.py, and then past any package."""
    tree = ast.parse(file.read_bytes(), file)
    reach = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    for folder in file.parents[reach:]:
        if "." in folder.name or not (folder / "__init__.py").exists():
            return folder
    return file.parents[-1]

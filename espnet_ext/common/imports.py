"""The user's source files that a module imports, directly or transitively. No module is executed."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path


def find_imported_files(module_names: Iterable[str]) -> dict[str, Path]:
    """Maps the given modules, and all that they import, to their files. Imports inside functions count.

    The standard library and espnet_ext are left out, as is any installed package that holds none of `module_names`.
    """
    pending = list(module_names)
    own_packages = {name.partition(".")[0] for name in pending}
    library_paths = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    library_paths += [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    files, visited = {}, set()
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if not name or name in visited or package == "espnet_ext":
            continue
        visited.add(name)
        pending.append(name.rpartition(".")[0])  # Importing a module runs its package's __init__.py.
        if (spec := _find_module_spec(name)) is None or not spec.has_location:
            continue
        file = Path(str(spec.origin))
        if package in own_packages or not any(map(file.is_relative_to, library_paths)):
            files[name] = file
            if file.suffix == ".py":
                pending += _list_imports(file, spec.parent or "")
    return files


def _find_module_spec(name: str) -> ModuleSpec | None:
    parent_name = name.rpartition(".")[0]
    if not parent_name:
        with suppress(ValueError):  # __main__ may have no spec.
            return find_spec(name)
        return None
    # find_spec would import the parent package.
    if (parent := _find_module_spec(parent_name)) is None or not parent.submodule_search_locations:
        return None
    locations = list(parent.submodule_search_locations)
    with suppress(KeyError):  # PathFinder raises it for a namespace package whose parent is not imported.
        return PathFinder.find_spec(name, locations)
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(Path(location, name.rpartition(".")[2])) for location in locations]
    return spec


def _list_imports(file: Path, package: str) -> Iterator[str]:
    """Candidate module names: in `from a import b`, b may be a module."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # Python reports it if the module is ever imported.
        return
    for node in ast.walk(tree):
        with suppress(ImportError):  # A relative import may have no parent package.
            match node:
                case ast.Import(names=aliases):
                    yield from (alias.name for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in aliases)
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield resolve_name(name, package)

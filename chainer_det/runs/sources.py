"""Finds the user's Python files that a config needs, so that the run folder can keep copies."""

import sys
from collections.abc import Iterator
from pathlib import Path

from chainer_det.config.components import SAVED_SOURCES, components_in


def named_files(config: object) -> dict[Path, str]:
    """Return each `file.py` that a `type` names, with the name of its copy."""
    named = [c["type"].rpartition(":")[0] for c in components_in(config) if ".py:" in c["type"]]
    copies: dict[Path, str] = {}
    for path in map(Path, dict.fromkeys(named)):
        name = path.name
        while name in copies.values():
            name = f"_{name}"
        copies[path] = name
    return copies


def project_sources(config: object) -> dict[str, Path]:
    """Return the named files and the project's imported modules, by the names of their copies.

    A `file.py` and the modules beside it go to the top of the run folder, and the rest to
    `sources/`. A package's other files come too, since a function may import them when called.
    """
    sources = {name: path for path, name in named_files(config).items()}
    file_folders = {path.parent.resolve() for path in sources.values()}
    imported = [c for c in components_in(config) if not c.built_in and ".py:" not in c["type"]]
    folders = (folder for c in imported for folder in (c.origins["type"].folder, Path.cwd()))
    roots = file_folders | {folder.resolve() for folder in folders if folder}
    roots |= {root / SAVED_SOURCES for root in roots}
    modules = [(root, file) for root, file in _imported_modules() if root in roots] if roots else []
    # The working directory is the project only if a component comes from there.
    packages = {c["type"].replace(":", ".").partition(".")[0] for c in imported}
    used = file_folders | {r for r, file in modules if file.parts[0].partition(".")[0] in packages}
    used |= {root / SAVED_SOURCES for root in used}
    for root, file in (module for module in modules if module[0] in used):
        if len(file.parts) > 1:
            beside = (other.relative_to(root) for other in (root / file).parent.glob("[!.]*.py"))
            sources |= {f"{SAVED_SOURCES}/{name}": root / name for name in (file, *beside)}
        elif root not in file_folders:
            sources[f"{SAVED_SOURCES}/{file}"] = root / file
        elif file.suffix == ".py":
            sources.setdefault(file.name, root / file)
    return {name: source for name, source in sources.items() if source.is_file()}


def _imported_modules() -> Iterator[tuple[Path, Path]]:
    """Yield the folder that each module was imported from, and the module's file below that."""
    resolved: dict[Path, Path] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # This wakes no lazy module.
        package = name.partition(".")[0]
        if isinstance(file, str) and package not in ("chainer_det", "__main__"):
            path = Path(file)
            n_parts = name.count(".") + (2 if path.stem == "__init__" else 1)
            if len(path.parts) > n_parts and path.parts[-n_parts].partition(".")[0] == package:
                root = path.parents[n_parts - 1]
                if root not in resolved:
                    resolved[root] = root.resolve()
                yield resolved[root], path.relative_to(root)

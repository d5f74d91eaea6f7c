"""Check that robowb/ is exactly what the notebooks export. With --write, make it so.

The export goes to an empty folder, because nbdev leaves a deleted notebook's module behind.
"""

import collections
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def modules(package: Path) -> dict[Path, str]:
    """The text of each module in a package, by its path inside it."""
    return {path.relative_to(package): path.read_text() for path in package.rglob("*.py")}


def notebook_faults() -> list[str]:
    """The slips that nbdev passes over in silence."""
    faults = []
    exporters = collections.defaultdict(list)
    for path in sorted((ROOT / "nbs").rglob("*.ipynb")):
        if ".ipynb_checkpoints" in path.parts:
            continue
        for cell in json.loads(path.read_text())["cells"]:
            source = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
            if re.search(r"^(?!#\|).*\n#\| *export", source, re.MULTILINE):
                faults.append(f"{path}: `#| export` is ignored unless it starts its cell")
            for module in re.findall(r"^#\| *default_exp (\S+)", source, re.MULTILINE):
                exporters[module].append(str(path))
    shared = (names for names in exporters.values() if len(names) > 1)
    return faults + [f"{' and '.join(names)} export to the same module" for names in shared]


def fresh_export() -> dict[Path, str]:
    """The modules that the notebooks give now."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "nbs", Path(folder, "nbs"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=folder, check=True)
        return modules(Path(folder, "robowb"))


def main() -> str | None:
    """Returns what is wrong, if anything is."""
    if faults := notebook_faults():
        return "\n".join(faults)
    package = ROOT / "robowb"
    fresh = fresh_export()
    present = modules(package)
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if "--write" in sys.argv:
        for name in stale:
            if name in fresh:
                (package / name).parent.mkdir(parents=True, exist_ok=True)
                (package / name).write_text(fresh[name])
            else:
                (package / name).unlink()
    elif stale:
        listed = ", ".join(map(str, stale))
        return f"robowb/ differs from the notebooks in {listed}. Edit nbs/, then `make export`."
    return None


if __name__ == "__main__":
    sys.exit(main())

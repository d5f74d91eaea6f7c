"""Build the nbdev site into _docs/: the README, the manual and every notebook. It needs Quarto.

nbdev only sees nbs/, so the pages are put beside the notebooks in a temporary copy.
"""

import html
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any

import nbformat
import yaml

ROOT = Path(__file__).resolve().parent.parent
LINK = r'<(?:a|img|link|script)\b[^<>]* (?:href|src)="([^"#:]+)[#"]'
ROOMS = ["methods", "engine", "data", "policy", "envs", "experiment", "launch", "jobs", "runs"]
ROOMS += ["robot", "analysis", "cli", "base"]


def as_page(text: str) -> str:
    """Markdown whose links lead to the site's pages. It has no other files of the repository."""
    text = re.sub(r"\[([^][]+)\]\((?:\.\./)?(?:LICENSE|papermill_runs/[^)]*)\)", r"\1", text)
    text = re.sub(r"\]\((\.\./)?nbs/", r"](\1", text).replace("README.md", "index.md")
    return re.sub(r"(\]\([\w./-]+)\.md\b", r"\1.qmd", text)


def site_links(text: str) -> str:
    """The welcome notebook's text, whose link to the README leads to the site's first page."""
    return text.replace("](../README.md", "](index.qmd")


def set_title_apart(path: Path) -> None:
    """Of a notebook's first cell nbdev keeps only the title and the summary, so the rest moves."""
    notebook = nbformat.read(path, 4)
    notebook.cells[0].source = site_links(notebook.cells[0].source)
    if found := re.fullmatch(r"(# .*(?:\n+> .*)?)\n\n(?!> )((?s:.+))", notebook.cells[0].source):
        notebook.cells[:1] = map(nbformat.v4.new_markdown_cell, found.groups())
    nbformat.write(notebook, path)


def configuration(readme: str) -> dict[str, Any]:
    """Quarto's, with the manual in the README's order, and the tutorials in the welcome's."""
    pages = re.findall(r"\((docs/[\w-]+)\.md\)", readme.partition("## The manual")[2])
    tutorials = re.findall(r"\((tutorials/\w+\.ipynb)\)", (ROOT / "nbs/welcome.ipynb").read_text())
    library = [{"section": name, "contents": f"{name}/**"} for name in ROOMS]
    sidebar = [
        "index.qmd",
        {"section": "Manual", "contents": [f"{page}.qmd" for page in dict.fromkeys(pages)]},
        {"section": "Tutorials", "contents": ["welcome.ipynb", *tutorials]},
        {"section": "Training notebooks", "contents": "train/*"},
        {"section": "Reports", "contents": "reports/*"},
        {
            "section": "Library",
            "contents": ["api.ipynb", "reporting.ipynb", "public.ipynb", *library],
        },
    ]
    return {
        "project": {"type": "website", "output-dir": "_docs"},
        "format": {
            "html": {
                "theme": "default",
                "toc": True,
                "toc-expand": 2,
                "code-overflow": "wrap",
                "html-math-method": "mathml",
            }
        },
        "from": "markdown+gfm_auto_identifiers-citations",
        "website": {
            "title": "robowb",
            "sidebar": {
                "style": "docked",
                "search": True,
                "collapse-level": 1,
                "contents": sidebar,
            },
        },
    }


def broken_links(site: Path) -> set[str]:
    """The files that a page names and the site lacks."""
    named = {
        page.parent / urllib.parse.unquote(html.unescape(link))
        for page in site.rglob("*.html")
        for link in re.findall(LINK, page.read_text())
    }
    return {str(path.resolve().relative_to(site)) for path in named if not path.exists()}


def main() -> str | None:
    """Returns what is wrong, if anything is."""
    readme = (ROOT / "README.md").read_text()
    site = ROOT / "_docs"
    with tempfile.TemporaryDirectory() as folder:
        nbs = shutil.copytree(ROOT / "nbs", Path(folder, "nbs"))
        shutil.copytree(ROOT / "robowb", Path(folder, "robowb"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for notebook in nbs.rglob("*.ipynb"):
            set_title_apart(notebook)
        for page in list(shutil.copytree(ROOT / "docs", nbs / "docs").glob("*.md")):
            page.with_suffix(".qmd").write_text(as_page(page.read_text()))
            page.unlink()
        (nbs / "index.qmd").write_text(as_page(readme))
        (nbs / "CHANGELOG.qmd").write_text(as_page((ROOT / "CHANGELOG.md").read_text()))
        (nbs / "_quarto.yml").write_text(yaml.safe_dump(configuration(readme)))
        subprocess.run([Path(sys.executable).with_name("nbdev-docs")], cwd=folder, check=True)
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(Path(folder, "_docs"), site)
    print(f"{len(list(site.rglob('*.html')))} pages. Open _docs/index.html.")
    return f"Broken links: {', '.join(sorted(lost))}" if (lost := broken_links(site)) else None


if __name__ == "__main__":
    sys.exit(main())

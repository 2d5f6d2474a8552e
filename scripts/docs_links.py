"""MkDocs hooks that keep links from docs/ to the rest of the repository working in the site.

Each linked file or folder becomes a page under `repository/`. A broken link stays, for MkDocs to report.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK_TARGET = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def page_of(path: Path) -> Path:
    """Where the page for a path of the repository lies, as if it were in docs/."""
    if path.is_relative_to(DOCS):
        return path
    page = DOCS / "repository" / path.relative_to(ROOT)
    return page if path.suffix == ".md" else page.with_name(f"{page.name}.md")


def listing(path: Path) -> str:
    """A page that shows a source file, or the names in a folder."""
    if path.is_dir():
        names = (each.name + "/" * each.is_dir() for each in sorted(path.iterdir()))
        text = "\n".join(name for name in names if not name.startswith((".", "__pycache__")))
    else:
        text = path.read_text(encoding="utf-8")
    front_matter = "---\nsearch: {exclude: true}\n---"
    return f"{front_matter}\n# `{path.relative_to(ROOT)}`\n\n`````{path.suffix[1:]}\n{text}\n`````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def publish(path: Path) -> None:
        uri = page_of(path).relative_to(DOCS).as_posix()
        if files.get_file_from_path(uri) is None:
            file = File.generated(config, uri, content="", inclusion=InclusionLevel.NOT_IN_NAV)
            files.append(file)
            file.content_string = relinked(path) if path.suffix == ".md" else listing(path)

    def relinked(page: Path) -> str:
        def relink(match: re.Match[str]) -> str:
            target = (page.parent / match[0]).resolve()
            if not target.exists() or not target.is_relative_to(ROOT):
                return match[0]
            if not target.is_relative_to(DOCS):
                publish(target)
            return Path(os.path.relpath(page_of(target), page_of(page).parent)).as_posix()

        return LINK_TARGET.sub(relink, page.read_text(encoding="utf-8"))

    for file in list(files.documentation_pages()):
        file.content_string = relinked(DOCS / file.src_uri)
    return files

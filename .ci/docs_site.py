"""MkDocs hooks: the README is the home page, and the reference lists whatever is public."""

import importlib
import inspect
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

_ROOT = Path(__file__).parent.parent
_PUBLIC_MODULES = ("ortbridge", "ortbridge.profiling", "ortbridge.plotting", "ortbridge.testing")
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:|#)([^)#\s]+)")


def _place_in_site(link, folder):
    path = posixpath.normpath(posixpath.join(folder, link))
    return "index.md" if path == "README.md" else path.removeprefix("docs/")


def on_files(files, config):
    """Add the README, and every file outside docs/ that a page links to."""
    files.append(File.generated(config, "index.md", abs_src_path=str(_ROOT / "README.md")))
    for page in list(files.documentation_pages()):
        for link in _RELATIVE_LINK.findall(page.content_string):
            place = _place_in_site(link, _folder_of(page))
            if files.get_file_from_path(place) is None and (_ROOT / place).is_file():
                files.append(File.generated(config, place, abs_src_path=str(_ROOT / place)))
    return files


def on_page_markdown(markdown, page, config, files):
    def relinked(match):
        place = _place_in_site(match[0], _folder_of(page.file))
        return place if files.get_file_from_path(place) else match[0]

    return _RELATIVE_LINK.sub(relinked, markdown).replace("<!-- reference -->", "\n\n".join(_reference()))


def _folder_of(file):
    return "." if file.src_uri == "index.md" else "docs"


def _reference():
    seen = set()
    for module in map(importlib.import_module, _PUBLIC_MODULES):
        values = [getattr(module, name) for name in sorted(module.__all__)]
        paths = [f"{v.__module__}.{v.__name__}" for v in values if inspect.isclass(v) or inspect.isfunction(v)]
        if paths := [path for path in paths if path not in seen]:
            seen.update(paths)
            yield f"## {module.__name__}"
            yield from (f"::: {path}" for path in paths)

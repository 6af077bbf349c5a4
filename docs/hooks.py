"""Makes the pages, which are written to be read in the repository, into a site for mkdocs."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import kvgrove

ROOT = Path(__file__).parents[1]


def on_config(config: Any) -> None:
    """List the pages in the order of the README's table."""
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    config.nav = ["index.md", *re.findall(r"\]\((?:docs/)?([\w-]+\.md)\)", table)]


def on_files(files: Files, config: Any) -> None:
    """Bring in what lies outside `docs/`."""
    examples = [f"examples/{path.name}" for path in ROOT.glob("examples/*.py")]
    outside = {name: name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", *examples)}
    outside["index.md"] = "README.md"
    for name, source in outside.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))


def on_page_markdown(markdown: str, **_: object) -> str:
    entries = "\n\n".join(f"::: kvgrove.{name}" for name in kvgrove.__all__)
    markdown = markdown.replace("::: kvgrove\n", f"{entries}\n")
    return re.sub(r"\]\((docs|\.\.)/", "](", markdown)

"""The file of ``--graph``, whose suffix says what to write."""

import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from fxdp.cli.errors import UsageError
from fxdp.errors import FxdpError

if TYPE_CHECKING:
    from fxdp.cli.report.picture import Picture

_MERMAID, _DOT, _RENDERED = (".mmd", ".mermaid", ".md"), (".dot", ".gv"), (".svg", ".png", ".pdf")
_RENDER_SECONDS = 60


def check_graph_file(name: str) -> Path:
    """Refuse a file that cannot be written. The path is made absolute, as the user's code may change folders."""
    path = Path(name).absolute()
    suffix = path.suffix.lower()
    if suffix not in _MERMAID + _DOT + _RENDERED:
        raise UsageError(
            f"--graph {name}: cannot tell the format.\nEnd the name in .mmd or .md for Mermaid, .dot for DOT, "
            "or .svg, .png or .pdf for a picture."
        )
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"the folder {path.parent} does not exist"
        raise UsageError(f"--graph {name}: {problem}.\nName a file in a folder that exists.")
    if suffix in _RENDERED and shutil.which("dot") is None:
        raise UsageError(
            f"--graph {name} needs Graphviz, and its `dot` program is not on the PATH.\n"
            "Install Graphviz, or end the name in .mmd or .dot for text."
        )
    return path


def write_graph_file(path: Path, picture: "Picture") -> None:
    from fxdp.cli.report.diagrams import dot, mermaid

    suffix = path.suffix.lower()
    text = mermaid(picture) if suffix in _MERMAID else dot(picture)
    content = (f"```mermaid\n{text}```\n" if suffix == ".md" else text).encode()
    if suffix in _RENDERED:
        content = _render(content, suffix.removeprefix("."))
    try:
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"--graph: cannot write {path}: {error.strerror}.\nName another file.") from error


def _render(source: bytes, kind: str) -> bytes:
    try:
        command = ["dot", f"-T{kind}"]
        return subprocess.run(command, input=source, capture_output=True, check=True, timeout=_RENDER_SECONDS).stdout
    except (OSError, subprocess.SubprocessError) as error:
        reason = (getattr(error, "stderr", None) or str(error).encode()).decode(errors="replace").strip()
        raise FxdpError(f"Graphviz failed: {reason}\nEnd the name in .mmd or .dot for text.") from error

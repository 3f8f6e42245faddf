"""A summary, rows and code as Markdown and as HTML."""

import html
import re
from collections.abc import Sequence

from tabulate import tabulate

from fxdp.reporting.escaping import for_html, for_markdown
from fxdp.reporting.rows import HEADERS, Row

Summary = Sequence[tuple[str, str]]  # labels and their text


def markdown(summary: Summary, rows: Sequence[Row], code: str | None) -> str:
    blocks = ["\n".join(f"- **{label}:** {for_markdown(text)}" for label, text in summary)]
    if rows:
        cells = [[for_markdown(cell) for cell in row] for row in rows]
        blocks.append(tabulate(cells, HEADERS, tablefmt="github", disable_numparse=True))
    if code:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        blocks.append(f"{fence}python\n{code}\n{fence}")
    return "\n\n".join(blocks)


def html_fragment(summary: Summary, rows: Sequence[Row], code: str | None) -> str:
    lines = "<br>\n".join(f"<b>{label}:</b> {for_html(text)}" for label, text in summary)
    blocks = [f"<p>{lines}</p>"]
    if rows:
        blocks.append(html_table(HEADERS, rows))
    if code:
        blocks.append(f"<pre>{html.escape(code)}</pre>")
    return "\n".join(blocks)


def html_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table with its cells on the left, where a notebook would put them on the right."""
    cells = [list(map(for_html, row)) for row in rows]
    table = tabulate(cells, headers, "unsafehtml", stralign=None, disable_numparse=True)
    return re.sub("<(t[dh])>", r'<\1 style="text-align: left">', table)

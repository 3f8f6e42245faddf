"""A picture as Mermaid and as DOT text."""

from collections.abc import Iterator

from fxdp.cli.report.picture import Box, Picture
from fxdp.reporting.escaping import for_dot, for_mermaid

_FILLS = {"value": "#ffffff", "transfer": "#fdebc8", "work": "#d6e8fa"}
_CROSSING = "#c2570c"  # of an arrow from one device to another


def mermaid(picture: Picture) -> str:
    names, lines = _names(picture), ["flowchart TD"]
    for index, device, boxes in _by_device(picture):
        lines.append(f'  subgraph device_{index}["{for_mermaid(device)}"]')
        for box in boxes:
            label = "<br/>".join(map(for_mermaid, [box.title, *box.notes]))
            lines.append(f'    {names[box]}["{label}"]:::{box.kind}')
        lines.append("  end")
    lines += [f"  {names[a]} {'-->' if a.device == b.device else '==>'} {names[b]}" for a, b in picture.arrows]
    lines += [f"  classDef {kind} fill:{fill},stroke:#555555,color:#000000" for kind, fill in _FILLS.items()]
    return "\n".join(lines) + "\n"


def dot(picture: Picture) -> str:
    names = _names(picture)
    lines = [
        "digraph program {",
        '  graph [fontname="Helvetica", fontsize=11, newrank=true, ranksep=0.7]',
        '  graph [label="Thick arrows cross between devices"]',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="filled,rounded", color="#555555"]',
        '  edge [color="#555555"]',
    ]
    for index, device, boxes in _by_device(picture):
        lines.append(f"  subgraph cluster_{index} {{")
        look = 'labelloc=b, labeljust=r, fontsize=14, style=rounded, color="#999999"'
        lines.append(f'    graph [label="{for_dot(device)}", {look}]')
        for box in boxes:
            label = "\\n".join(map(for_dot, [box.title, *box.notes]))
            lines.append(f'    {names[box]} [label="{label}", fillcolor="{_FILLS[box.kind]}"]')
        lines.append("  }")
    for a, b in picture.arrows:
        lines.append(f"  {names[a]} -> {names[b]}" + f' [color="{_CROSSING}", penwidth=2]' * (a.device != b.device))
    return "\n".join([*lines, "}"]) + "\n"


def _names(picture: Picture) -> dict[Box, str]:
    return {box: f"box_{number}" for number, box in enumerate(picture.boxes)}


def _by_device(picture: Picture) -> Iterator[tuple[int, str, list[Box]]]:
    for index, device in enumerate(picture.devices):
        if boxes := [box for box in picture.boxes if box.device == index]:
            yield index, device, boxes

"""Result files. A measurement may be split over several runs, whose rows are merged."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Results = dict[str, Any]
CellResults = dict[str, Any]

_MUST_MATCH = ("hardware", "versions", "size", "precision", "dropout")


class ResultsError(Exception):
    """A file cannot be read, or its figures cannot stand beside the others."""


def load(paths: Iterable[Path]) -> Results:
    return functools.reduce(merge, map(_read, paths), {"cells": []})


def add_to_file(path: Path, new: Results) -> None:
    merged = merge(load([path] if path.exists() else []), new)
    try:
        path.write_text(json.dumps(merged, indent=2) + "\n")
    except OSError as error:
        raise ResultsError(f"cannot write {path}: {error.strerror}; name a file in a folder that exists") from error


def merge(old: Results, new: Results) -> Results:
    """Add the rows of ``new`` to those of the same cell in ``old``, or replace them."""
    for key in _MUST_MATCH:
        if key in old and key in new and old[key] != new[key]:
            raise ResultsError(f"runs that differ in {key} cannot be merged ({old[key]}, {new[key]}): keep them apart")
    cells: dict[tuple[str, int], CellResults] = {}
    for cell in [*old["cells"], *new["cells"]]:
        known = cells.get((cell["model"], cell["replicas"]), {"rows": {}})
        cells[cell["model"], cell["replicas"]] = {**known, **cell, "rows": known["rows"] | cell["rows"]}
    models = [model for model, _ in cells]
    order = sorted(cells, key=lambda key: (models.index(key[0]), key[1]))
    return {**old, **new, "cells": [cells[key] for key in order]}


def figure(cell: CellResults, row: str, *keys: str) -> Any:
    """A row's ``wall_ms``, or what ``keys`` lead to. ``None`` if the row failed or was not measured."""
    found = cell["rows"].get(row)
    for key in keys or ["wall_ms"]:
        found = None if found is None else found.get(key)
    return found


def conditions(results: Results) -> str:
    return (
        f"{', '.join(results['hardware'])}; torch {results['versions']['torch']}; "
        f"{results['size']}-size models; {results['precision']}; dropout {results['dropout']}"
    )


def placement(results: Results) -> str:
    """What a reader must know about where the replicas ran."""
    found = {cell["placement"] for cell in results["cells"]}
    if found == {"sharing 1 GPU"}:
        return "replicas share one GPU, so host cost is real and link cost is absent"
    if found == {"virtual devices"}:
        return "virtual devices, whose times say nothing about GPUs"
    by_count = sorted({(cell["replicas"], cell["placement"]) for cell in results["cells"]})
    return "; ".join(f"{replicas} replicas: {where}" for replicas, where in by_count)


def _read(path: Path) -> Results:
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ResultsError(f"cannot read {path}: {error}") from error
    if not isinstance(results, dict) or "cells" not in results:
        raise ResultsError(f"{path} was not written by benchmarks.step or benchmarks.traffic")
    return results

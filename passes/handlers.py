"""A graph holds no ``except``. So code that expects an operator to fail on some values cannot be captured."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator

from fxdp.errors import CaptureError
from fxdp.passes.program import Program, location, operator_name, user_frames
from fxdp.reporting import Row

_MAY_FAIL = re.compile(
    r"(linalg_)?(cholesky|p?inv(erse)?|solve|lstsq|svd(vals)?|eig(vals)?h?|lu(_factor)?|multinomial)"
)
_CATCHES = re.compile(r"\b(BaseException|Exception|RuntimeError|_?LinAlgError)\b")


def refuse_handlers(program: Program) -> list[Row]:
    guarded_lines = functools.cache(lambda path: list(_guarded_lines(path)))  # a file may change between traces
    for node in program.graph.nodes:
        if node.op.startswith("call") and _MAY_FAIL.fullmatch(operator_name(node)):
            for path, line in user_frames(node.stack_trace or ""):
                if any(line in lines for lines in guarded_lines(path)):
                    raise CaptureError(f"{operator_name(node)} stands in a try block ({location(node)})")
    return []


def _guarded_lines(path: str) -> Iterator[range]:
    try:
        source = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # the file has been edited, or is a notebook's cell
        return
    for block in ast.walk(source):
        if isinstance(block, ast.Try) and any(
            not h.type or _CATCHES.search(ast.unparse(h.type)) for h in block.handlers
        ):
            yield range(block.body[0].lineno, (block.body[-1].end_lineno or 0) + 1)

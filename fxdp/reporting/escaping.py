"""Escaping the user's text, such as names, paths and error messages, so that it acts in no format."""

import html
import re

_LONE_UNDERSCORE = r"(?<![^\W_])_|_(?![^\W_])"  # within a word it marks nothing


def printable(text: str) -> str:
    """Spell out newlines and escape codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def for_markdown(text: str) -> str:
    return re.sub(rf"[\\`*\[\]<>|&~$]|{_LONE_UNDERSCORE}", r"\\\g<0>", printable(text))


def for_html(text: str) -> str:
    """Escape for HTML, and for a notebook, which would typeset what lies between dollar signs."""
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def for_mermaid(text: str) -> str:
    """Escape for a quoted label. Mermaid takes ``direction LR`` for a statement even there."""
    unsafe = rf"[^\w .,:/-]|{_LONE_UNDERSCORE}|(?<=direction) "
    return re.sub(unsafe, lambda match: f"#{ord(match[0])};", printable(text))


def for_dot(text: str) -> str:
    """Escape for a quoted label, in which Graphviz reads entities as well as backslashes."""
    return re.sub(r'[\\"]', r"\\\g<0>", printable(text)).replace("&", "&amp;")

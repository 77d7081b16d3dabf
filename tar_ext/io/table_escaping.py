"""Escaping of CSV cells against formula injection.

Text that a spreadsheet would evaluate, or that whitespace trimming would change, is written with
a leading apostrophe, which is removed on reading.
"""

import polars as pl

# U+FF1D, U+FF0B, U+FF0D and U+FF20 are the full-width forms of = + - @.
_UNSAFE_TEXT = r"^'*[=+\-@\uFF1D\uFF0B\uFF0D\uFF20\s]|\s$"
_NEGATIVE_NUMBER = r"^-[0-9]+(\.[0-9]+)?$"


def escape_formula(text: pl.Expr) -> pl.Expr:
    """Prepends an apostrophe to each value of `text` that is unsafe in a CSV cell."""
    return pl.when(_needs_escape(text)).then(text.str.replace("^", "'")).otherwise(text)


def unescape_or_strip(text: pl.Expr) -> pl.Expr:
    """Inverts `escape_formula` on escaped values, and strips whitespace from the others."""
    unescaped = text.str.slice(1)
    is_escaped = text.str.starts_with("'") & _needs_escape(unescaped)
    return pl.when(is_escaped).then(unescaped).otherwise(text.str.strip_chars())


def _needs_escape(text: pl.Expr) -> pl.Expr:
    return text.str.contains(_UNSAFE_TEXT) & ~text.str.contains(_NEGATIVE_NUMBER)

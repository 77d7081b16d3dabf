"""The order of domains that are given as text. It is inferred only where it is unambiguous."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from tar_ext.io.column_names import split_words

SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trn", "tr", "fit"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "va", "tune"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "te", "holdout"), "test"),
}
_MAX_SPLIT_NAMES = 10
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTH_BY_WORD = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for length in (3, 4, len(name))
}
_PERIOD_WORDS = frozenset(split_words("year quarter month week wk day hour period step"))
# Words whose order is not alphabetical.
_ORDINAL_WORDS = frozenset(
    split_words(
        "spring summer fall autumn winter monday tuesday wednesday thursday friday saturday "
        "sunday mon tue wed thu fri sat sun morning noon afternoon evening night early mid middle "
        "late before during after pre post past present current future previous next last old new "
        "recent young first second third fourth one two three four low medium high small large "
        "source target i ii iii iv ix"
    )
)


class AmbiguousOrderError(Exception):
    """The values have an order, but it cannot be inferred from their text."""


class TextOrder(NamedTuple):
    """The dense rank of each value, and whether the values are times or plain names."""

    ranks: list[int]
    is_time: bool
    is_alphabetical: bool = False


def has_split_names(values: Sequence[str]) -> bool:
    """Returns True if `values` name both a training set and a validation or test set."""
    if len(values) > _MAX_SPLIT_NAMES:
        return False
    splits = {SPLIT_BY_WORD.get(word) for value in values for word in split_words(value)}
    return "train" in splits and not splits.isdisjoint(("val", "test"))


def infer_text_order(values: Sequence[str], is_time: bool = False) -> TextOrder:
    """Orders distinct values: periods by time, numbered names by number, others alphabetically.

    Args:
        values: The distinct values, such as "Q1 2020", "2020-3", "Mar 2020", "week 9" or "north".
        is_time: True if the values are known to be times.

    Raises:
        AmbiguousOrderError: The values are ordered, but neither by their numbers nor as text.
    """
    templates = set()
    numbers = []
    for value in values:
        tokens = re.findall(r"\d+|[^\W\d_]+|[^\s_]", _remove_ordinal_suffix(value.casefold()))
        templates.add(tuple(map(_get_placeholder, tokens)))
        tokens = [token for token in tokens if token.isdecimal() or token in _MONTH_BY_WORD]
        numbers.append(tuple(_MONTH_BY_WORD.get(token) or float(token) for token in tokens))
    if len(templates) == 1 and numbers[0]:
        return _order_by_numbers(values, templates.pop(), numbers, is_time)

    num_ordered = sum(map(_has_ordered_content, values))
    is_ordered = is_time or 2 * num_ordered > len(values) or _has_unpadded_numbers(values)
    if len(values) > 1 and is_ordered:
        raise AmbiguousOrderError
    return TextOrder(_compute_ranks(values), is_time=False, is_alphabetical=True)


def _compute_ranks(sort_keys: Sequence[Any]) -> list[int]:
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(sort_keys)))}
    return [rank_by_key[key] for key in sort_keys]


def _remove_ordinal_suffix(value: str) -> str:
    return re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", value)


def _get_placeholder(token: str) -> str:
    if token.isdecimal():
        return "<number>"
    return "<month>" if token in _MONTH_BY_WORD else token


def _has_ordered_content(value: str) -> bool:
    words = set(split_words(value))
    has_ordered_word = bool(words & (_ORDINAL_WORDS | _PERIOD_WORDS | _MONTH_BY_WORD.keys()))
    # In many languages most months begin with their English abbreviation.
    is_month = value.isalpha() and value[:3].casefold() in _MONTH_BY_WORD
    has_year_or_range = re.search(r"(?<!\d)(19|20)\d\d(?!\d)|^\W*\d+\b", value) is not None
    return has_ordered_word or is_month or has_year_or_range


def _has_unpadded_numbers(values: Sequence[str]) -> bool:
    """Returns True if most values are numbered, and their text order has "W10" before "W9"."""
    numbered = sorted(value for value in values if re.search(r"\d", value))
    padded = [re.sub(r"\d+", lambda match: match[0].zfill(20), value) for value in numbered]
    return 2 * len(numbered) > len(values) and padded != sorted(padded)


def _order_by_numbers(
    values: Sequence[str],
    template: tuple[str, ...],
    numbers: list[tuple[float, ...]],
    is_time: bool,
) -> TextOrder:
    """Orders values that differ only in their `numbers`."""
    fields = list(zip(*numbers, strict=True))
    is_year = [all(1900 <= number <= 2100 for number in field) for field in fields]
    is_time = is_time or any(is_year) or not _PERIOD_WORDS.isdisjoint(template)
    if len(fields) > 2:
        try:
            dates = [datetime.fromisoformat(value) for value in values]
            return TextOrder(_compute_ranks(dates), is_time=True)
        except ValueError:
            if not is_year[0] or len(fields) > 3 or max(fields[1]) > 12:
                raise AmbiguousOrderError from None
        return TextOrder(_compute_ranks(numbers), is_time=True)
    if any(is_year):
        keys = numbers if is_year[0] else [key[::-1] for key in numbers]
        return TextOrder(_compute_ranks(keys), is_time=True)
    # Without a year, months may wrap around, and either of two numbers may be the major one.
    is_monotonic = all(first[-1] <= second[-1] for first, second in pairwise(sorted(numbers)))
    has_fraction = "<number>.<number>" in "".join(template)
    counts_backward = "ago" in template or template[:2] == ("t", "-")
    is_ambiguous = "<month>" in template or has_fraction or counts_backward or not is_monotonic
    if len(values) > 1 and is_ambiguous:
        raise AmbiguousOrderError
    return TextOrder(_compute_ranks(numbers), is_time)

"""Recognition of missing values and dates, and parsing of numbers, in a table's text cells."""

from collections.abc import Sequence
from functools import cached_property

import polars as pl

from tar_ext.errors import ConfigError, Parameter
from tar_ext.io.table import Table
from tar_ext.io.table_parser import DECIMAL_POINT_PATTERN

# What R, pandas, databases, spreadsheets and people write for a missing value, in lower case.
NA_VALUES = (
    *("na", "n/a", "n.a.", "#n/a", "#na", "nan", "nat", "<na>", "null", "<null>", "(null)", "\\n"),
    *("none", "nil", "missing", "undefined", "unknown", "unk", "not available", "(blank)", "tbd"),
    *("?", "??", "???", ".", "-", "--", "---", "\u2013", "\u2014"),
)
ISO_DATE_PATTERN = r"^\d{4}[-/]\d\d?[-/]\d\d?"
NON_ISO_DATE_PATTERN = (
    r"(?i)^\d\d?([/.-]\d\d?[/.-]\d{2,4}|/\d{4})\b"
    r"|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
    r"[ ,./-]+(\d\d?,? )?\d{2,4}\b"
)
# Any locale's notation. U+2212 is the minus sign, U+2019 the typographic apostrophe, and \p{Sc} a
# currency symbol.
_NUMBER_PATTERN = r"^[-+\u2212(]?\p{Sc}?-?[\d.,\s'\u2019]*\d([eE][-+]?\d+)?\s?[\p{Sc}%]?[-)]?$"
_BOOLEAN_VALUES = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_DECIMAL_COMMA_PATTERN = r"^[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?\s?[\p{Sc}%]?$"
_AMBIGUOUS_COMMA_PATTERN = r"^[-+]?[1-9][0-9]{0,2},[0-9]{3}\s?[\p{Sc}%]?$"
_AMBIGUOUS_POINT_PATTERN = r"^[^\d.]*[1-9][0-9]{0,2}\.[0-9]{3}\D*$"
_NUM_SAMPLE_ROWS = 100


def replace_na_values(text: pl.Series) -> pl.Series:
    """Replaces each of `NA_VALUES`, in any letter case, with null."""
    return text.set(text.str.to_lowercase().is_in(NA_VALUES).fill_null(False), None)


def is_mostly_true(mask: pl.Series) -> bool:
    """Returns True if `mask` has non-null values and at least half of them are True."""
    return 0 < mask.count() <= 2 * mask.sum()


class NumberParser:
    """Parses the numeric columns of a table, all with the same decimal separator.

    Args:
        table: The table.
        columns: The columns from which the decimal separator is inferred.
        decimal: "." or ",", or None to infer it. Thousands separators are accepted only if it is
            given, because 1,234 and 1.234 are ambiguous.
    """

    def __init__(self, table: Table, columns: Sequence[str], decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise ConfigError(Parameter("decimal"), f" must be '.' or ',', but got {decimal!r}")
        self.table = table
        self._columns = columns
        self._is_decimal_given = decimal is not None
        # Fast path: most text columns cast directly to float, and are parsed only here.
        self._parsed_columns: dict[str, pl.Series] = {}
        unparsed_columns = []
        for text in (table.frame[column] for column in columns):
            if text.dtype != pl.String:
                continue
            numbers = text.cast(pl.Float64, strict=False)
            if 0 < numbers.count() == text.count():
                self._parsed_columns[text.name] = numbers
            else:
                unparsed_columns.append(text)
        if decimal is None:
            decimal = "," if any(map(_has_decimal_comma, unparsed_columns)) else "."
        self.decimal = decimal

    def is_numeric(self, column: str) -> bool:
        """Returns True if at least half of the values of `column` are numbers or booleans."""
        values = self.table.frame[column]
        if values.dtype != pl.String:
            return values.dtype.is_numeric() or values.dtype == pl.Boolean
        if column in self._parsed_columns:
            return True
        values = replace_na_values(values).str.to_lowercase()
        if values.count() > 0 and values.is_in(list(_BOOLEAN_VALUES)).all():
            return True
        number_mask = values.str.contains(f"{_NUMBER_PATTERN}|^(true|false)$")
        return is_mostly_true(number_mask & ~values.str.contains(NON_ISO_DATE_PATTERN))

    def parse_column(self, column: str, *remedy: str) -> pl.Series:
        """Returns `column` as float64, with null for missing values.

        `remedy` are `ConfigError` parts that are appended to the error for a cell of other text.
        """
        values = self.table.frame[column]
        if values.dtype.is_numeric() or values.dtype == pl.Boolean:
            return values.cast(pl.Float64).fill_nan(None)
        values = self.table.get_text(column)
        if self.decimal == "." and not self._is_decimal_given:
            self._check_decimal_point(values)
        if self.decimal == "." and column in self._parsed_columns:
            return self._parsed_columns[column].fill_nan(None)
        numbers = self._cast_to_float(values)
        if numbers.null_count() > values.null_count():
            values = replace_na_values(values)
            numbers = self._cast_to_float(self._normalize_notation(values))
            self.table.check_cells(
                column,
                numbers.is_null() & values.is_not_null(),
                f"is not a number with the decimal separator {self.decimal!r}. Correct it, or set ",
                Parameter("decimal"),
                " to '.' or ',' if it has a thousands separator or a decimal comma",
                *remedy,
            )
            numbers = (numbers / 100).zip_with(values.str.ends_with("%").fill_null(False), numbers)
        return numbers.fill_nan(None)

    def _check_decimal_point(self, text: pl.Series) -> None:
        """Raises an error if every point in `text` may be a thousands separator."""
        if text.head(_NUM_SAMPLE_ROWS).str.contains(DECIMAL_POINT_PATTERN).any():
            return
        point_mask = text.str.contains(r"\.\d")
        if not point_mask.any():
            return
        if not text.filter(point_mask).str.contains(_AMBIGUOUS_POINT_PATTERN).all():
            return
        if self.table.separator in (",", None):
            # Such files have decimal points, but no number format writes both 500 and 12.340.
            has_integer = text.str.contains(r"^-?[1-9]\d{0,2}$").any()
            is_ambiguous = has_integer and text.str.contains(r"\.\d\d0$").any()
        else:
            is_ambiguous = not self._has_decimal_point
        if is_ambiguous:
            self.table.check_cells(
                text.name,
                point_mask,
                "may have a decimal point or a thousands separator; set ",
                Parameter("decimal"),
                " to '.' for the former, or to ',' for the latter",
            )

    @cached_property
    def _has_decimal_point(self) -> bool:
        return any(
            values.str.contains(DECIMAL_POINT_PATTERN).any()
            if values.dtype == pl.String
            else values.dtype.is_float()
            for values in (self.table.frame[column] for column in self._columns)
        )

    def _normalize_notation(self, text: pl.Series) -> pl.Series:
        """Converts Unicode digits, signs and booleans, and removes units and digit grouping."""
        text = text.str.normalize("NFKC").str.to_lowercase().str.replace("\u2212", "-")
        text = text.replace(_BOOLEAN_VALUES).str.replace(r"\s?%$", "")
        if text.str.extract(r"(\p{Sc})").drop_nulls().n_unique() == 1:
            text = text.str.replace(r"\s?\p{Sc}\s?", "")
        if not self._is_decimal_given:
            return text
        separators = "[ '\u2019.]" if self.decimal == "," else "[ '\u2019,]"
        grouped_mask = text.str.contains(
            rf"^[-+]?[1-9]\d{{0,2}}(,\d\d)*({separators}\d{{3}})+([.,]\d+)?$"
        )
        return text.str.replace_all(separators, "").zip_with(grouped_mask.fill_null(False), text)

    def _cast_to_float(self, text: pl.Series) -> pl.Series:
        if self.decimal == ",":
            # Points become commas, so a point among decimal commas is an error, not a misreading.
            text = text.str.replace_many([",", "."], [".", ","])
        return text.cast(pl.Float64, strict=False)


def _has_decimal_comma(text: pl.Series) -> bool:
    """Returns True if `text` is mostly numeric and has a comma that can only be decimal."""
    comma_mask = text.str.contains(_DECIMAL_COMMA_PATTERN)
    ambiguous_mask = text.str.contains(_AMBIGUOUS_COMMA_PATTERN)
    if not (comma_mask & ~ambiguous_mask).any():
        return False
    return is_mostly_true(replace_na_values(text).str.contains(_NUMBER_PATTERN))

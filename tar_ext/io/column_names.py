"""What the name of a column indicates about its role."""

import re
import unicodedata

UNNAMED_PREFIX = "Unnamed: "  # pandas' prefix for a column whose header cell is empty
# The names under which pandas, Polars, R, Spark and spreadsheets save a row index, normalized.
_ROW_INDEX_NAME = re.compile(
    r"unnamed:[\d.]+|(index)?level\d+|index|idx|row(id|index|names?|nr|num|number)?|\.\.\.1|c0|"
)


def normalize_column_name(name: str) -> str:
    """Removes case, whitespace, hyphens, underscores, a leading # and RecBole's type suffix."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"^#|:(token|float)(_seq)?$|[\s_-]+", "", folded)


def split_words(name: str) -> list[str]:
    """Returns the lower-case words of a name in any style, such as `paperId` or `Paper ID 2`."""
    name = re.sub(r":(token|float)(_seq)?$", "", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


_TIME_WORDS = frozenset(
    split_words(
        "year yr quarter qtr month week day hour date datetime time timestamp timestep ts step "
        "period season semester epoch snapshot when created published joined at"
    )
)


def is_row_index_name(name: str) -> bool:
    """Returns True for a name such as `index`, `level_0` or `Unnamed: 0`."""
    return _ROW_INDEX_NAME.fullmatch(normalize_column_name(name)) is not None


def is_id_name(name: str) -> bool:
    """Returns True for a name such as `paper_id`, `userID` or `id_client`."""
    words = split_words(name)
    return not {"id", "uid", "uuid", "guid"}.isdisjoint(words[:1] + words[-1:])


def is_time_name(name: str) -> bool:
    """Returns True for a name such as `year`, `created_at` or `date_joined`."""
    words = split_words(name)
    return bool(words) and (words[-1] in _TIME_WORDS or words[0] in ("year", "date", "timestamp"))

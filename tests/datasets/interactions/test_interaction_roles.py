"""Negative feedback, row indices and other shapes in interaction tables and user tables."""

import pytest

from sample_tables import write_csv
from tar_ext.datasets import load_interactions
from tar_ext.errors import InputError

USERS = range(1, 31)
PAIRS = [(user, (5 * user + step) % 41 + 2) for user in USERS for step in range(14)]
ITEM_LISTS = [[user, *range(user, user + 6 + user % 4)] for user in USERS]


def write_feedback(tmp_path, name, values):
    rows = [(*pair, values[index % 2]) for index, pair in enumerate(PAIRS)]
    return write_csv(tmp_path / "log.csv", [("user", "item", name), *rows])


def get_pairs(task):
    pairs = task.interactions.t().tolist()
    return {(int(task.user_ids[user]), int(task.item_ids[item])) for user, item in pairs}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("purchased", [1, 0]),
        ("y", [1, -1]),
        ("watch_time", [35.5, 0]),
        ("outcome", [True, False]),
        ("kept", ["yes", "no"]),
        ("converted", [1, ""]),
    ],
)
def test_numeric_feedback_raises_until_configured(tmp_path, name, values):
    path = write_feedback(tmp_path, name, values)
    with pytest.raises(InputError, match=f"'{name}'.*negative feedback"):
        load_interactions(path)
    assert get_pairs(load_interactions(path, rating_column=name, min_rating=1)) == set(PAIRS[::2])
    assert get_pairs(load_interactions(path, rating_column="")) == set(PAIRS)


@pytest.mark.parametrize("values", [["like", "dislike"], ["Y", "N"], ["click", "no_click"]])
def test_text_feedback_raises(tmp_path, values):
    with pytest.raises(InputError, match=f"'{values[1]}' may be negative feedback"):
        load_interactions(write_feedback(tmp_path, "event", values))


@pytest.mark.parametrize(
    ("name", "values"),
    [("hour", [0, 5]), ("session_id", [0, 1]), ("plays", [1, 8]), ("sex", "FM"), ("", [0, 1])],
)
def test_other_columns_are_ignored(tmp_path, name, values):
    assert get_pairs(load_interactions(write_feedback(tmp_path, name, values))) == set(PAIRS)


OTHER_SHAPES = {
    "growing lists": ITEM_LISTS,
    "shrinking lists": sorted(ITEM_LISTS, key=len, reverse=True),
    "short lists": [row[:4] for row in ITEM_LISTS],
    "lists in a cell": [("user", "item"), *((row[0], row[1:]) for row in ITEM_LISTS * 6)],
    "two rows": list(zip(*PAIRS, strict=True)),
    "matrix": [[(user + item) % 2 for item in range(9)] for user in USERS],
    "named matrix": [("user", *"abcde"), *((user, 1, 0, 1, 0, 1) for user in USERS)],
    "row index": [(index, *pair) for index, pair in enumerate(PAIRS)],
}


@pytest.mark.parametrize("shape", OTHER_SHAPES)
def test_table_of_other_shape_raises(tmp_path, shape):
    with pytest.raises(InputError, match="one row per"):
        load_interactions(write_csv(tmp_path / "log.csv", OTHER_SHAPES[shape]))


def test_time_split_orders_periods(tmp_path):
    quarters = [f"Q{index % 4 + 1} {2020 + index // 4}" for index in range(14)]
    rows = [(*pair, quarters[index % 14]) for index, pair in enumerate(PAIRS)]
    path = write_csv(tmp_path / "log.csv", [("user", "item", "time"), *rows])
    task = load_interactions(path, shift="time")
    users, items = task.interactions[:, task.split == 0].tolist()
    actual = {
        (int(task.user_ids[u]), int(task.item_ids[i])) for u, i in zip(users, items, strict=True)
    }
    assert actual == {pair for index, pair in enumerate(PAIRS) if index % 14 < 9}


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([("", "member", "sex"), *((u - 1, u, "FM"[u > 20]) for u in USERS)], {}),
        ([("", "user", "sex"), *((31 - u, u, "FM"[u > 20]) for u in USERS)], {}),
        (
            [("user", "joined"), *((u, f"2020-1-{u}") for u in USERS)],
            {"group_value": "2020-01-20"},
        ),
    ],
)
def test_user_table_finds_id_and_group(tmp_path, rows, options):
    users = write_csv(tmp_path / "users.csv", rows)
    task = load_interactions(write_feedback(tmp_path, "plays", [1, 2]), users, **options)
    assert {int(task.user_ids[user]) for user in task.group.nonzero()} == set(range(21, 31))


def test_user_table_with_two_possible_ids_raises(tmp_path):
    rows = [("nr", "member", "sex"), *((31 - user, user, "FM"[user > 20]) for user in USERS)]
    users = write_csv(tmp_path / "users.csv", rows)
    with pytest.raises(InputError, match="name the id column user_id"):
        load_interactions(write_feedback(tmp_path, "plays", [1, 2]), users, group_column="sex")

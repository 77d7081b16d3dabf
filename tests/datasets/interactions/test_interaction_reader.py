import polars as pl
import pytest
import torch

from sample_interactions import INTERACTIONS, USERS, write_rows, write_sample_tables
from tar_ext.datasets import load_interactions, load_movielens
from tar_ext.errors import InputError


@pytest.fixture
def table_paths(tmp_path):
    return write_sample_tables(tmp_path)


def get_id_pairs(task, mask):
    return {
        (int(task.user_ids[u]), int(task.item_ids[i])) for u, i in task.interactions[:, mask].t()
    }


def get_group_members(task):
    return {int(task.user_ids[user]) for user in task.group.nonzero()}


def test_load_interactions_splits_per_user_and_selects_by_group(table_paths):
    task = load_interactions(*table_paths, group_column="Gender", train_bias=1)
    assert get_id_pairs(task, task.split >= 0) == {row[:2] for row in INTERACTIONS}
    for split, count in enumerate([7, 1, 2]):
        assert torch.bincount(task.interactions[0, task.split == split]).tolist() == [count] * 60
    assert get_group_members(task) == set(range(1, 61, 2))
    assert torch.equal(task.train_user_mask, task.group)
    assert torch.equal(task.test_environments["0.0"][1], ~task.group)
    assert load_interactions(*table_paths, group_column="age").train_user_mask.all()
    older = load_interactions(*table_paths, group_column="age", group_value="25")
    assert get_group_members(older) == {user for user, age, _ in USERS if age > 25}


def test_load_interactions_orders_time_windows_by_first_occurrence(tmp_path):
    task = load_interactions(
        write_rows(tmp_path / "log", [(*INTERACTIONS[0][:3], 2000), *INTERACTIONS]), shift="time"
    )
    time = {row[:2]: row[3] for row in INTERACTIONS}
    times = [
        sorted(time[pair] for pair in get_id_pairs(task, task.split == split)) for split in range(5)
    ]
    assert all(times[split][-1] < times[split + 1][0] for split in range(4))
    assert len(times[0]) == pytest.approx(360, abs=3)
    assert task.interactions.shape[1] == 600
    assert task.user_ids[task.num_users :] == ["56", "57", "58", "59", "60"]


@pytest.mark.parametrize("shift", ["gender", "age", "time"])
def test_load_movielens_reads_grouplens_and_recbole_files(tmp_path, table_paths, shift):
    write_rows(tmp_path / "ml-100k/u.data", INTERACTIONS, "\t")
    write_rows(tmp_path / "ml-100k/u.user", [(*row, "writer", "T8H1N") for row in USERS], "|")
    expected = load_movielens("ml-100k", shift, root=tmp_path)
    header = "user_id:token\titem_id:token\trating:float\ttimestamp:float"
    write_rows(tmp_path / "ml-100k/ml-100k.inter", INTERACTIONS[::-1], "\t", header)
    write_rows(
        tmp_path / "ml-100k/ml-100k.user", USERS, "\t", "user_id:token\tage:token\tgender:token"
    )
    assert load_movielens("ml-100k", shift, root=tmp_path).describe() == expected.describe()
    write_rows(tmp_path / "ml-1m/ratings.dat", INTERACTIONS, "::")
    write_rows(tmp_path / "ml-1m/users.dat", [(u, g, age, 4, "48067") for u, age, g in USERS], "::")
    ml_1m = load_movielens("ml-1m", shift, root=tmp_path)
    assert torch.equal(ml_1m.interactions, expected.interactions)
    expected_members = [
        u for u, age, gender in USERS if (age > 18 if shift == "age" else gender == "M")
    ]
    assert get_group_members(ml_1m) == {
        user for user in expected_members if shift != "time" or user < 56
    }
    with pytest.raises(FileNotFoundError, match=r"u\.data.*grouplens"):
        load_movielens(root=tmp_path / "empty")


def test_load_interactions_accepts_format_variants(tmp_path, table_paths):
    def compute_checksum(path, **options):
        return load_interactions(path, shift="time", min_rating=2, **options).describe()["sha256"]

    dated_rows = [
        (item, f"{2000 + time}-01-02", f"{rating},0", user)
        for user, item, rating, time in INTERACTIONS
    ]
    title = "\ufeffMy export\n\n Movie Id ;Date;Rating;USER ID"
    pl.read_csv(table_paths[0]).write_parquet(tmp_path / "log.parquet")
    custom_path = write_rows(tmp_path / "custom.tsv", INTERACTIONS, "\t", "a\tb\tc\td")
    columns = {"user_column": "a", "item_column": "b", "rating_column": "c", "time_column": "d"}
    assert {
        compute_checksum(write_rows(tmp_path / "saved.csv", dated_rows, ";", title)),
        compute_checksum(
            write_rows(
                tmp_path / "ratings.csv", INTERACTIONS, header="userId,movieId,rating,timestamp"
            )
        ),
        compute_checksum(tmp_path / "log.parquet"),
        compute_checksum(custom_path, **columns),
    } == {compute_checksum(table_paths[0])}
    filtered = load_interactions(table_paths[0], min_rating=4)
    assert get_id_pairs(filtered, filtered.split >= 0) == {
        row[:2] for row in INTERACTIONS if row[2] >= 4
    }


@pytest.mark.parametrize(
    ("interaction_text", "user_text", "options", "message"),
    [
        ("who,what\na,b", None, {}, "user_column="),
        ("user,item\na,", None, {}, "row 2.*not an id"),
        ("user,item\n", None, {}, "no rows"),
        ("user,item\na,b", None, {}, "too small"),
        ("user,item,label\na,b,1\na,c,0", None, {}, "row 3.*min_rating="),
        ("user,item\na,b", None, {"shift": "time"}, "time_column="),
        ("user,item,time\na,b,Monday", None, {"shift": "time"}, "row 2.*not a number"),
        ("user,item,time\na,b,01/02/2024", None, {"shift": "time"}, "date_format="),
        ("user,item,clicked\na,b,1\na,c,0", None, {}, "row 3.*min_rating="),
        ("user,item,rating\na,b,dislike", None, {}, "row 2.*not a numeric rating"),
        ("user,item\n1,b\nNA,c", None, {}, "row 3.*missing"),
        ("user,item\n1,b\n1.0,c", None, {}, "row 3.*second notation"),
        (None, None, {"time_column": "timestamp"}, "no effect"),
        (None, "id,sex\n1,F\n2,NA", {}, "group_value="),
        (None, None, {"min_rating": 9}, "no interaction rated"),
        (None, None, {"group_column": "age"}, "users="),
        (None, "id,age,job\n1,2,x", {}, "group_column="),
        (None, "id,job\n1,a\n2,b\n3,c", {}, "group_value="),
        (None, "id,job\n1,a\n2,b", {"group_value": "c"}, "contains none of the training users"),
        (None, "id,job\n1,a\n1,b", {}, "row 3.*duplicates"),
        (None, "id,job\n01,a\n02,b", {}, "contains none of the interactions' user ids"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*outside the group")
def test_load_interactions_invalid_input_raises(
    table_paths, interaction_text, user_text, options, message
):
    for path, text in zip(table_paths, (interaction_text, user_text), strict=True):
        path.write_text(text or path.read_text())
    with pytest.raises(InputError, match=message):
        load_interactions(table_paths[0], table_paths[1] if user_text else None, **options)


@pytest.mark.parametrize(
    ("header", "make_cells", "options"),
    [
        ("id,age", lambda user: [user], {}),  # the median of the users who interacted
        ("id,paying", lambda user: [user > 30], {"group_value": "True"}),
        ("key,paying", lambda user: [int(user > 30)], {"group_value": 1}),
        ("id,joined", lambda user: [f"{1990 + user}-01-15"], {"group_value": "2020-06-01"}),
        ("id,user,age", lambda user: [f"name {user}", user], {"group_column": "age"}),
    ],
)
def test_load_interactions_groups_by_attribute_type(table_paths, header, make_cells, options):
    write_rows(table_paths[1], [(user, *make_cells(user)) for user in range(1, 400)], header=header)
    assert get_group_members(load_interactions(*table_paths, **options)) == set(range(31, 61))


def test_load_interactions_creates_no_empty_environment(table_paths):
    assert list(load_interactions(table_paths[0]).test_environments) == ["all users"]
    uneven_path = write_rows(table_paths[0], INTERACTIONS[3:])
    assert get_group_members(load_interactions(uneven_path)) == set(range(2, 61))
    tied_times_path = write_rows(
        table_paths[0], [(*row[:3], row[3] // 130) for row in INTERACTIONS]
    )
    with pytest.warns(UserWarning, match="many times are equal"):
        task = load_interactions(tied_times_path, shift="time")
    assert [split for split, _ in task.test_environments.values()] == task.split.unique()[
        2:
    ].tolist()


@pytest.mark.parametrize("num_columns", [2, 4])
def test_load_interactions_numbered_header_raises(tmp_path, num_columns):
    path = tmp_path / "log.csv"
    path.write_text(
        "\n".join(",".join(map(str, row[:num_columns])) for row in [range(4), *INTERACTIONS])
    )
    with pytest.raises(InputError, match="header that pandas writes"):
        load_interactions(path)
    task = load_interactions(path, user_column="0", item_column="1", rating_column="")
    assert set(task.user_ids) <= {str(row[0]) for row in INTERACTIONS}


def test_load_interactions_converts_binary_ids_to_text(tmp_path):
    rows = [(bytes([200, user]), item) for user, item, _, _ in INTERACTIONS]
    pl.DataFrame(rows, ["user", "item"], orient="row").write_parquet(tmp_path / "log.parquet")
    assert load_interactions(tmp_path / "log.parquet").user_ids[0] == "c801"


def test_load_interactions_warns_about_missing_attribute(table_paths):
    write_rows(
        table_paths[1], [(user, gender) for user, _, gender in USERS[:50]], header="id,gender"
    )
    with pytest.warns(UserWarning, match="10 users"):
        assert get_group_members(load_interactions(*table_paths)) == set(range(1, 51, 2))

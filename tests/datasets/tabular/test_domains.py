"""The order of domains, splits by time, and splits that the user defines."""

import pytest
import torch

from sample_tables import LABELS, NODES, SHUFFLED_NODES, load_sample, repeat_values
from tar_ext.datasets import split_graph
from tar_ext.datasets.conversion import convert_data
from tar_ext.errors import InputError

SPLITS = repeat_values(["train", "Train", "train", "valid", "TEST", ""])


def load_domains(tmp_path, values, name="group", **options):
    return load_sample(tmp_path, {name: repeat_values(values[::-1])}, domain_column=name, **options)


@pytest.mark.parametrize(
    "periods",
    [
        ["Q3 2019", "Q4 2019", "Q1 2020"],
        ["2019Q4", "2020Q1", "2020Q2"],
        ["4th quarter 2019", "1st quarter 2020", "2nd quarter 2020"],
        ["H2/2019", "H1/2020", "H2/2020"],
        ["2020-9", "2020-10", "2021-1"],
        ["9/2020", "10/2020", "1/2021"],
        ["2020M9", "2020M10", "2021M1"],
        ["Sept 2020", "October 2020", "Apr 2021"],
        ["2020-Sep", "2020-Oct", "2021-Apr"],
        ["2020-W9", "2020-W10", "2021-W1"],
        ["KW 9 2020", "KW 10 2020", "KW 1 2021"],
        ["week 2", "week 9", "week 10"],
        ["2020-9-30", "2020-10-1", "2020-10-10"],
        ["2019/20", "2020/21", "2021/22"],
        ["202009", "202010", "202101"],
        ["2020.25", "2020.5", "2021.0"],
    ],
)
def test_periods_are_chronological_and_mark_a_split_by_time(tmp_path, periods):
    task = load_domains(tmp_path, periods)
    assert task.domain_names == periods
    assert task.data.time_rank.tolist() == repeat_values([2, 1, 0])
    assert task.data.time_rank[task.data.train_mask].unique().tolist() == [0]


@pytest.mark.parametrize(
    "names",
    [["site 2", "site 9", "site 10"], ["0-9", "10-19", "100-109"], ["EU", "NA", "north"], "123"],
)
def test_other_domains_are_in_natural_order_and_not_times(tmp_path, names):
    task = load_domains(tmp_path, names)
    assert task.domain_names == list(names)
    assert "time_rank" not in task.data


@pytest.mark.parametrize(
    "names",
    [
        ["Nov", "Dec", "Jan"],
        ["Nov-19", "Dec-19", "Jan-20"],
        ["Q3 19", "Q4 19", "Q1 20"],
        ["Fall 2019", "Spring 2020", "Fall 2020"],
        ["M\u00e4rz 2020", "Mai 2020", "Juni 2020"],
        ["Monday", "Tuesday", "Friday"],
        ["early", "mid", "late"],
        ["Januar", "Februar", "M\u00e4rz"],
        ["3 months ago", "2 months ago", "0 months ago"],
        ["t-2", "t-1", "t-0"],
        ["W9", "W10", "W10b"],
        ["under 18", "18-64", "65+"],
        ["0.25 mm", "0.5 mm", "0.75 mm"],
        ["9:30 AM", "11:00 AM", "1:00 PM"],
        ["2020.9", "2020.10", "2020.11"],
        ["11.2019", "12.2019", "1.2020"],
        ["112019", "122019", "012020"],
        ["20209", "202010", "20211"],
        ["31122019", "01012020", "02012020"],
    ],
)
def test_ambiguous_order_raises_until_listed(tmp_path, names):
    with pytest.raises(InputError, match=r"is ambiguous.*domain_order="):
        load_domains(tmp_path, names)
    assert load_domains(tmp_path, names, domain_order=names).domain_names == names
    with pytest.raises(InputError, match="is not listed in domain_order="):
        load_domains(tmp_path, names, domain_order=names[:2])


@pytest.mark.parametrize(
    ("names", "date_format"),
    [(["Nov-19", "Dec-19", "Jan-20"], "%b-%y"), (["2020.9", "2020.10", "2021.1"], "%Y.%m")],
)
def test_date_format_resolves_ambiguous_order(tmp_path, names, date_format):
    assert load_domains(tmp_path, names, date_format=date_format).domain_names == names


def test_split_graph_orders_text_by_the_same_rules(tmp_path):
    data = load_sample(tmp_path).data
    for names in (["Q4 2019", "Q1 2020", "Q2 2020"], ["8", "9", "10"]):
        assert split_graph(data, repeat_values(names)).domain_id.tolist() == repeat_values(range(3))
    with pytest.raises(InputError, match="is ambiguous"):
        split_graph(data, repeat_values(["Nov", "Dec", "Jan"]))
    with pytest.raises(InputError, match="split names"):
        split_graph(data, SPLITS)
    with pytest.raises(InputError, match="split names"):
        split_graph(data, repeat_values(["fit", "tune", "holdout"]))


def test_timestamps_of_plain_data_are_binned(tmp_path):
    task = convert_data(split_graph(load_sample(tmp_path).data, SHUFFLED_NODES))
    assert task.data.domain_id.tolist() == [node // 6 for node in SHUFFLED_NODES]


def test_timestamps_of_plain_data_without_env_id_form_few_environments(tmp_path):
    data = split_graph(load_sample(tmp_path).data, SHUFFLED_NODES)
    del data.env_id
    expected = torch.tensor(SHUFFLED_NODES)[data.train_mask] // 6
    assert torch.equal(convert_data(data).data.env_id[data.train_mask], expected)


@pytest.mark.parametrize("names", [["janvier", "mai", "avril"], ["1119", "1219", "0120"]])
def test_unordered_values_in_time_column_raise(tmp_path, names):
    with pytest.raises(InputError, match="is ambiguous"):
        load_domains(tmp_path, names, name="month")


def test_temporal_overrides_detection(tmp_path):
    assert "time_rank" in load_domains(tmp_path, "123", name="time_step").data
    assert "time_rank" in load_domains(tmp_path, "123", temporal=True).data
    for options in ({"temporal": False}, {"descending": True}, {"shift": "none"}):
        assert "time_rank" not in load_domains(tmp_path, "123", name="year", **options).data
    with pytest.raises(InputError, match="temporal= requires"):
        load_domains(tmp_path, "123", temporal=True, descending=True)


@pytest.mark.parametrize("descending", [False, True])
def test_timestamps_are_binned_within_splits(tmp_path, descending):
    times = [1_600_000_000 + 10 * node for node in SHUFFLED_NODES]
    task = load_sample(tmp_path, {"t": times}, domain_column="t", descending=descending)
    data = task.data
    assert data.domain_id.tolist() == [node // 6 for node in SHUFFLED_NODES]
    assert task.domain_names[0] == "1600000000 to 1600000050"
    assert data.domain_id[data.test_mask].bincount().count_nonzero() == 4
    assert descending or data.time_rank.tolist() == SHUFFLED_NODES


@pytest.mark.parametrize(
    ("name", "cells"),
    [("part", SPLITS), ("usage", ["training set", "test set"]), ("train_mask", [True, False])],
)
def test_split_as_domain_column_raises(tmp_path, name, cells):
    with pytest.raises(InputError, match="split_column="):
        load_domains(tmp_path, cells, name=name)


def test_split_column_sets_masks_of_labeled_nodes(tmp_path):
    columns = {"part": SPLITS, "label": ["", *LABELS[1:]], "year": [node // 40 for node in NODES]}
    task = load_sample(tmp_path, columns, split_column="part", domain_column="year")
    data = task.data
    assert data.train_mask.tolist() == [node > 0 and node % 6 < 3 for node in NODES]
    assert data.val_mask.tolist() == [node % 6 == 3 for node in NODES]
    assert data.test_mask.tolist() == [node % 6 == 4 for node in NODES]
    assert torch.equal(data.env_id[data.train_mask], data.domain_id[data.train_mask])
    assert task.feature_names == ["score"]
    assert "time_rank" not in data


def test_split_column_without_validation_holds_out_training_nodes(tmp_path):
    columns = {"part": ["train"] * 100 + ["test"] * 20, "time": NODES}
    data = load_sample(tmp_path, columns, split_column="part", domain_column="time").data
    assert (int(data.train_mask.sum()), int(data.val_mask.sum())) == (80, 20)
    assert (data.train_mask | data.val_mask).tolist() == [node < 100 for node in NODES]
    assert data.env_id[data.train_mask].bincount().tolist() == [8] * 10
    assert data.time_rank.tolist() == list(NODES)


@pytest.mark.parametrize(
    ("cells", "message"),
    [([0, 1, 2], "'0' is not a split"), (["train", "val"], "no labeled node has the value 'test'")],
)
def test_split_column_invalid_values_raise(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        load_sample(tmp_path, {"part": repeat_values(cells)}, split_column="part")

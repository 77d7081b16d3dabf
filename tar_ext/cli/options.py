"""The options that `train` and `compare` have in common. None means that a flag was omitted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

METHOD_NAMES = (
    "erm, diffusion, tar, tar-paper, stable, stable+tar, irm, vrex, groupdro, kl-dro, coral, "
    "dann, srgnn, propagation, self-training, logit-adjustment, community-dro, "
    "eerm, flood, cit, gnm, gat-dvd, or a custom method as module:Class."
)


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Selects a data set or the user's tables. `cli.data` passes the fields to the loaders."""

    dataset: Annotated[
        str | None,
        Option(
            help="cbas, webkb, webkb-as-published, twitch, cora-word, cora-degree, arxiv-time, "
            "arxiv-degree, planetoid-cora-degree, planetoid-cora, planetoid-citeseer, cora-full, "
            "pubmed, photo, lastfm, roman-empire, minesweeper, citation-networks, citeseer, "
            "arxiv-label, ml-100k, ml-1m, "
            "or the path of a .pt file of the GOOD benchmark."
        ),
    ] = None
    shift: Annotated[
        str | None,
        Option(
            help="For graphs: covariate (the default for tables), concept, locality, popularity, "
            "density, community or none. For MovieLens: gender (the default), age or time. For "
            "--interactions: group (the default) or time."
        ),
    ] = None
    train_bias: Annotated[
        float | None,
        Option(
            help="The probability that a node or user of the favored group is selected for "
            "training. For citeseer and arxiv-label (default: 0.8), and for interactions."
        ),
    ] = None
    download: Annotated[bool, Option(help="Download a data set's missing files.")] = True

    edges: Annotated[Path | None, Option(help="An edge table: CSV, TSV, Parquet or xlsx.")] = None
    nodes: Annotated[Path | None, Option(help="The node table for --edges.")] = None
    id_column: Annotated[
        str | None, Option(help="The node table's id column. Default: id, node_id or node.")
    ] = None
    label_column: Annotated[
        str | None, Option(help="The node table's class column. Default: label.")
    ] = None
    domain_column: Annotated[
        str | None, Option(help="The node table's column to split by. Default: the node degree.")
    ] = None
    domain_order: Annotated[
        list[str] | None,
        Option(help="A value of --domain-column; repeat it for each value, from first to last."),
    ] = None
    temporal: Annotated[
        bool | None,
        Option(help="Train without the nodes of later domains. Default: if the domains are times."),
    ] = None
    split_column: Annotated[
        str | None,
        Option(help="The node table's column of train, val and test, instead of --shift."),
    ] = None
    feature_columns: Annotated[
        list[str] | None,
        Option(
            help="A feature column; repeatable. Default: all other columns, except ids, masks, "
            "free text and copies of the label."
        ),
    ] = None
    categorical_columns: Annotated[
        list[str] | None, Option(help="A column to one-hot encode even if numeric; repeatable.")
    ] = None
    ignore_columns: Annotated[
        list[str] | None, Option(help="A column that is not a feature; repeatable.")
    ] = None
    standardize: Annotated[
        bool | None,
        Option(help="Scale features to mean 0 and variance 1 on the training nodes. Default: on."),
    ] = None
    source_column: Annotated[
        str | None, Option(help="The edge table's source column. Default: source, src or from.")
    ] = None
    target_column: Annotated[
        str | None, Option(help="The edge table's target column. Default: target, dst or to.")
    ] = None
    weight_column: Annotated[
        str | None, Option(help="The edge table's weight column, or '' for none. Default: weight.")
    ] = None
    missing_labels: Annotated[
        list[str] | None, Option(help="A label value that marks a node as unlabeled; repeatable.")
    ] = None
    directed: Annotated[
        bool | None, Option("--directed", help="Do not add the reverse of each edge.")
    ] = None
    descending: Annotated[
        bool | None,
        Option("--descending/--ascending", help="Train on the highest or on the lowest domains."),
    ] = None
    metric: Annotated[
        Literal["accuracy", "roc_auc"] | None,
        Option(help="The metric for --nodes; roc_auc requires two classes. Default: accuracy."),
    ] = None

    interactions: Annotated[
        Path | None, Option(help="A table with one row per interaction of a user and an item.")
    ] = None
    users: Annotated[Path | None, Option(help="A table of user attributes.")] = None
    user_column: Annotated[
        str | None, Option(help="The user id column. Default: user_id, user or the like.")
    ] = None
    item_column: Annotated[
        str | None, Option(help="The item id column. Default: item_id, item or the like.")
    ] = None
    time_column: Annotated[
        str | None, Option(help="The column for --shift time. Default: timestamp or the like.")
    ] = None
    rating_column: Annotated[
        str | None, Option(help="The rating or feedback column. Default: rating or the like.")
    ] = None
    min_rating: Annotated[
        float | None,
        Option(help="The lowest rating that counts as an interaction. Default: all count."),
    ] = None
    group_column: Annotated[
        str | None, Option(help="The user attribute that defines the group for biased selection.")
    ] = None
    group_value: Annotated[
        str | None,
        Option(help="The group's users have this text in --group-column, or a larger number."),
    ] = None

    decimal: Annotated[str | None, Option(help='The decimal separator: "." or ",".')] = None
    date_format: Annotated[
        str | None, Option(help="The strftime format of dates, such as %d/%m/%Y.")
    ] = None
    encoding: Annotated[str | None, Option(help="The tables' encoding. Default: utf-8.")] = None
    split_seed: Annotated[int | None, Option(help="The random seed of the data split.")] = None


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Overrides the preset's model."""

    model: Annotated[
        str | None,
        Option(
            help="For graphs: gcn, gat, sgc, appnp or polynormer. For interactions: lightgcn, ngcf "
            "or stable."
        ),
    ] = None
    hidden: Annotated[int | None, Option(help="The hidden width, summed over heads.")] = None
    layers: Annotated[int | None, Option(help="The number of message-passing layers.")] = None
    heads: Annotated[int | None, Option(help="The number of attention heads.")] = None
    dropout: Annotated[float | None, Option(help="The dropout rate of hidden layers.")] = None
    input_dropout: Annotated[float | None, Option(help="The dropout rate of the features.")] = None
    penalty: Annotated[float | None, Option(help="A recommender's L2 coefficient.")] = None


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Overrides the method's options, and the preset's optimizer, selection and sampler."""

    option: Annotated[
        list[str] | None,
        Option(help="A method option as NAME=VALUE, such as steps=3; repeatable."),
    ] = None
    epochs: Annotated[
        int | None,
        Option(
            help="The maximum number of epochs. Default: until the validation score stops rising."
        ),
    ] = None
    patience: Annotated[
        int | None,
        Option(help="Stop after this many epochs without a better validation score; 0 for never."),
    ] = None
    lr: Annotated[float | None, Option(help="Adam's learning rate.")] = None
    weight_decay: Annotated[float | None, Option(help="Adam's weight decay.")] = None
    select: Annotated[
        Literal["val", "id_val"] | None,
        Option(help="The split that selects the epoch: shifted (val, the default) or unshifted."),
    ] = None
    top_k: Annotated[
        int | None, Option(help="The number of items recommended to each user. Default: 20.")
    ] = None
    sampler: Annotated[
        str | None, Option(help="neighbours or walks. Default: full-batch training.")
    ] = None
    batch_size: Annotated[
        int | None, Option(help="The number of seed nodes, walk roots or triples in a batch.")
    ] = None
    batches: Annotated[
        int | None, Option(help="The number of batches per epoch, for --sampler walks.")
    ] = None
    fanout: Annotated[
        list[int] | None,
        Option(help="The number of neighbors sampled per node in a hop; repeat it for each hop."),
    ] = None

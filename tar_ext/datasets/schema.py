"""The description of a user's tables that a run stores, so that later snapshots are read alike."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from torch import Tensor

FeatureKind = Literal["number", "vector", "category"]
DEGREE_FEATURE_NAMES = ("constant", "log(1 + degree)")


@dataclass(frozen=True)
class FeatureColumn:
    """A column of the node table, and the consecutive features that it yields.

    Attributes:
        name: The name of the column.
        kind: "number" yields one feature, "vector" one per element, and "category" one indicator
            per entry of `categories`.
        mean: The mean of each numeric feature over the training nodes. It replaces missing values.
        categories: The values of a "category" column, in lower case. Others set no indicator.
    """

    name: str
    kind: FeatureKind
    mean: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()

    @property
    def feature_names(self) -> list[str]:
        if self.kind == "category":
            return [f"{self.name}={category}" for category in self.categories]
        if self.kind == "vector":
            return [f"{self.name}[{index}]" for index in range(len(self.mean))]
        return [self.name]


@dataclass(frozen=True, kw_only=True)
class TableSchema:
    """How `load_tables` converted two tables to a graph. `read_snapshot` repeats the conversion.

    `data.x` always has the tables' own units. A run's model is trained on `standardize(data.x)`.

    Attributes:
        id_column: The node table's id column.
        label_column: The node table's label column.
        class_names: The label of each class index.
        missing_labels: The labels that meant unlabeled.
        feature_columns: The columns of `data.x`, in order. If there are none, the features are
            `DEGREE_FEATURE_NAMES`.
        center: [num_features], the value that `standardize` subtracts. Empty disables it.
        scale: [num_features], the value by which `standardize` then divides.
        source_column: The edge table's source column, or None if it is the default one.
        target_column: The edge table's target column, or None if it is the default one.
        weight_column: The edge table's weight column, or None if the graph is unweighted.
        directed: False if the edges were symmetrized.
        decimal: The decimal separator that the user set, or None if it was inferred.
        encoding: The encoding of text files.
    """

    id_column: str
    label_column: str
    class_names: tuple[str, ...]
    missing_labels: tuple[str, ...] = ()
    feature_columns: tuple[FeatureColumn, ...] = ()
    center: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    source_column: str | None = None
    target_column: str | None = None
    weight_column: str | None = None
    directed: bool = False
    decimal: str | None = None
    encoding: str = "utf-8"

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of `data.x`."""
        if not self.feature_columns:
            return list(DEGREE_FEATURE_NAMES)
        return [name for column in self.feature_columns for name in column.feature_names]

    def standardize(self, x: Tensor) -> Tensor:
        """Returns `(x - center) / scale` for dense features `x` [..., num_features]."""
        if not self.center:
            return x
        return (x - x.new_tensor(self.center)).div_(x.new_tensor(self.scale))

    def to_json(self) -> dict[str, Any]:
        """Returns a dictionary that `json.dumps` accepts."""
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "TableSchema":
        """Inverts `to_json`."""
        fields = _convert_lists_to_tuples(content)
        fields["feature_columns"] = tuple(
            FeatureColumn(**_convert_lists_to_tuples(column))
            for column in fields["feature_columns"]
        )
        return cls(**fields)


def _convert_lists_to_tuples(content: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in content.items()
    }

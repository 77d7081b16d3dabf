"""Prints the tables of docs/diffusion.md from the results of shift_study.py."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, stdev

from scipy import stats

from shift_study import ABLATIONS, ALTERNATIVE_GRIDS, SEEDS, SETTINGS, Setting, read_records
from tar_ext.formatting import format_percent, format_signed_percent, format_table

REAL_GROUPS = ("development", "confirmation")


class Results:
    """The reported runs, by setting and variant."""

    def __init__(self) -> None:
        self._records = defaultdict(list)
        for record in sorted(read_records(), key=lambda record: record["seed"]):
            self._records[record["setting"], record["variant"]].append(record)

    def list_settings(self, variants: Iterable[str], groups: Iterable[str]) -> list[Setting]:
        """Returns the settings of `groups` in which all `variants` have all seeds."""
        return [
            setting
            for setting in SETTINGS.values()
            if setting.group in groups
            and all(len(self._records[setting.name, name]) == len(SEEDS) for name in variants)
        ]

    def get_scores(self, setting: Setting, variant: str, score: str) -> list[float]:
        return [record[score] for record in self._records[setting.name, variant]]

    def get_mean(self, setting: Setting, variant: str, score: str = "test") -> float:
        return fmean(self.get_scores(setting, variant, score))

    def get_gain(self, setting: Setting, variant: str, score: str = "test") -> float:
        return self.get_mean(setting, variant, score) - self.get_mean(setting, "erm", score)

    def format_difference(
        self, setting: Setting, variant: str, score: str = "test", baseline: str = "erm"
    ) -> str:
        """Formats the mean paired difference with the half-width of its 95 % interval."""
        scores = self.get_scores(setting, variant, score)
        baseline_scores = self.get_scores(setting, baseline, score)
        differences = [a - b for a, b in zip(scores, baseline_scores, strict=True)]
        margin = stats.t.ppf(0.975, len(SEEDS) - 1) * stdev(differences) / len(SEEDS) ** 0.5
        return format_signed_percent(fmean(differences), margin)

    def select_alternative(self, setting: Setting) -> str:
        """Returns ERM or the simple alternative, whichever has the best mean validation score."""
        variants = ["erm", *ALTERNATIVE_GRIDS]
        return max(variants, key=lambda variant: self.get_mean(setting, variant, "val"))


def format_gain_table(results: Results) -> str:
    rows = [
        [
            setting.name,
            setting.group,
            format_percent(results.get_mean(setting, "erm")),
            format_percent(results.get_mean(setting, "diffusion")),
            results.format_difference(setting, "diffusion"),
            *(
                format_signed_percent(results.get_gain(setting, "diffusion", score))
                for score in ("last_test", "balanced", "tail")
            ),
        ]
        for setting in results.list_settings(["erm", "diffusion"], REAL_GROUPS)
    ]
    header = ["Setting", "Group", "ERM", "Diffusion", "Gain", "Gain at the last epoch"]
    return format_table([*header, "Gain in balanced accuracy", "Gain in worst communities"], rows)


def format_summary_table(results: Results) -> str:
    settings = results.list_settings(["erm", "diffusion"], REAL_GROUPS)
    subsets: dict[str, Callable[[Setting], bool]] = {
        "biased or shifted": lambda setting: setting.shift != "none",
        "of these, development": lambda setting: (
            setting.shift != "none" and setting.group == "development"
        ),
        "of these, confirmation": lambda setting: (
            setting.shift != "none" and setting.group == "confirmation"
        ),
        "unshifted": lambda setting: setting.shift == "none",
        "heterophilous": lambda setting: setting.is_heterophilous,
    }
    rows = []
    for name, is_member in subsets.items():
        members = list(filter(is_member, settings))
        cells = [
            format_signed_percent(
                aggregate([results.get_gain(setting, "diffusion", score) for setting in members])
            )
            for aggregate, score in (
                (fmean, "test"),
                (fmean, "tail"),
                (min, "test"),
                (min, "last_test"),
            )
        ]
        rows.append([name, str(len(members)), *cells])
    header = ["Settings", "Count", "Mean gain", "Mean gain in worst communities", "Lowest gain"]
    return format_table([*header, "Lowest gain at the last epoch"], rows)


def format_variant_rows(
    results: Results, settings: list[Setting], variants: list[str]
) -> list[list[str]]:
    """Returns a row of gains over ERM per setting, followed by a row of their means."""
    gains = [[results.get_gain(setting, name) for name in variants] for setting in settings]
    gains.append([fmean(column) for column in zip(*gains, strict=True)])
    labels = [*(setting.name for setting in settings), "mean"]
    return [
        [label, *map(format_signed_percent, row)] for label, row in zip(labels, gains, strict=True)
    ]


def format_alternative_table(results: Results) -> str:
    variants = ["diffusion", *ALTERNATIVE_GRIDS]
    settings = results.list_settings(variants, REAL_GROUPS)
    rows = format_variant_rows(results, settings, variants)
    leads = []
    for row, setting in zip(rows, settings, strict=False):
        best = results.select_alternative(setting)
        row += [best, results.format_difference(setting, "diffusion", baseline=best)]
        leads.append(results.get_mean(setting, "diffusion") - results.get_mean(setting, best))
    rows[-1] += ["", format_signed_percent(fmean(leads))]
    return format_table(["Setting", *variants, "Best on validation", "Diffusion minus it"], rows)


def format_ablation_table(results: Results) -> str:
    variants = ["diffusion", *ABLATIONS]
    rows = format_variant_rows(results, results.list_settings(variants, REAL_GROUPS), variants)
    return format_table(["Setting", *variants], rows)


def format_extended_erm_table(results: Results) -> str:
    variants = ["diffusion", "extended-erm"]
    rows = format_variant_rows(results, results.list_settings(variants, REAL_GROUPS), variants)
    return format_table(["Setting", "diffusion", "ERM on the extended grid"], rows)


def format_inductive_table(results: Results) -> str:
    rows = [
        [
            setting.name,
            format_percent(results.get_mean(setting, "inductive erm")),
            format_percent(results.get_mean(setting, "inductive diffusion")),
            results.format_difference(setting, "inductive diffusion", baseline="inductive erm"),
        ]
        for setting in results.list_settings(["inductive erm", "inductive diffusion"], REAL_GROUPS)
    ]
    return format_table(["Setting", "ERM", "Diffusion", "Gain"], rows)


def format_minority_region_table(results: Results) -> str:
    variants = ["erm", *ALTERNATIVE_GRIDS, "diffusion", "no ascent", "double ascent"]
    settings = results.list_settings(variants, ["controlled"])
    header = ["Method"]
    for setting in settings:
        header += [f"Worse region, noise {setting.shift}", f"All nodes, noise {setting.shift}"]
    rows = []
    for variant in variants:
        scores = [
            results.get_mean(setting, variant, score)
            for setting in settings
            for score in ("worst_domain", "test")
        ]
        rows.append([variant, *map(format_percent, scores)])
    return format_table(header, rows)


def format_tables() -> list[str]:
    results = Results()
    return [
        format_summary_table(results),
        format_gain_table(results),
        format_extended_erm_table(results),
        format_alternative_table(results),
        format_ablation_table(results),
        format_inductive_table(results),
        format_minority_region_table(results),
    ]


if __name__ == "__main__":
    print(*format_tables(), sep="\n\n")

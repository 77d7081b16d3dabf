"""Formats a diagnosis as sentences and tables."""

from collections.abc import Callable

from tar_ext.experiments.diagnosis.recommendation import MIN_SETTINGS, Recommendation
from tar_ext.experiments.diagnosis.report import DiagnosisReport, Shift
from tar_ext.experiments.node_statistics import SPLIT_LABELS
from tar_ext.formatting import format_name, format_percent, format_signed_percent, format_table

QUANTITY_LABELS = {
    "features": "all features",
    "degree": "degree",
    "coverage": "label coverage",
    "classes": "classes",
    "homophily": "homophily",
}
_MAX_LISTED_ROWS = 3


def format_diagnosis(report: DiagnosisReport, details: bool) -> str:
    target_label = get_target_label(report)
    rows = []
    for quantity, shift in report.shifts.items():
        is_fraction = quantity in ("coverage", "homophily")
        format_mean = _format_fraction if is_fraction else _format_number
        rows.append([QUANTITY_LABELS[quantity], *_format_shift(shift, format_mean)])
        if quantity == "features":
            rows += _format_features(report, details)
        elif quantity == "classes":
            rows += _format_classes(report, details)

    shifted_count = sum(shift.is_detected for shift in report.features.values())
    paragraphs = [
        f"{report.training_nodes:,} training nodes against {report.target_nodes:,} {target_label} "
        "nodes. A distance is 0 for equal and 1 for disjoint distributions.",
        format_table(["mean of", "training", target_label, "distance", "shift"], rows),
        f"Shifted features: {shifted_count:,} of {len(report.features):,}.",
    ]
    unseen_names = [name for name, x in report.classes.items() if x.training == 0 and x.target > 0]
    if unseen_names:
        fraction = sum(report.classes[name].target for name in unseen_names)
        paragraphs[-1] += (
            f" {_format_fraction(fraction)} of the {target_label} nodes have a class without "
            f"training nodes, such as {format_name(unseen_names[0])}; no model can predict it."
        )
    paragraphs += _format_recommendation(report.recommendation, details)
    return "\n\n".join(paragraphs)


def get_target_label(report: DiagnosisReport) -> str:
    return SPLIT_LABELS.get(report.target, report.target)


def rank_class_changes(report: DiagnosisReport) -> list[str]:
    """Returns the class names, from the largest change of their fraction."""
    changes = {name: abs(x.target - x.training) for name, x in report.classes.items()}
    return sorted(changes, key=changes.__getitem__, reverse=True)


def _format_features(report: DiagnosisReport, details: bool) -> list[list[str]]:
    names = list(report.features)
    if not details:
        names = [name for name in names if report.features[name].is_detected][:_MAX_LISTED_ROWS]
    return [
        [f"  {format_name(name)}", *_format_shift(report.features[name], _format_number)]
        for name in names
    ]


def _format_classes(report: DiagnosisReport, details: bool) -> list[list[str]]:
    rows = []
    for name in rank_class_changes(report)[: None if details else _MAX_LISTED_ROWS]:
        fractions = report.classes[name]
        means = [_format_fraction(fractions.training), _format_fraction(fractions.target)]
        rows.append([f"  {format_name(name)}", *means, "", ""])
    return rows


def _format_shift(shift: Shift | None, format_mean: Callable[[float], str]) -> list[str]:
    if shift is None:
        return ["", "", "", "unknown"]
    means = ["" if mean is None else format_mean(mean) for mean in (shift.training, shift.target)]
    return [*means, f"{shift.distance:.2f}", shift.size]


def _format_recommendation(recommendation: Recommendation, details: bool) -> list[str]:
    profile = recommendation.profile
    paragraphs = [
        f"Case: {recommendation.case}.\nThe training labels have a homophily score of "
        f"{profile.homophily:.2f}, and {_format_fraction(profile.unlabeled_fraction)} of the "
        "training graph has no training label."
    ]
    if recommendation.evidence:
        paragraphs.append(_format_evidence(recommendation))
        if details:
            paragraphs.append(_format_settings(recommendation))

    if recommendation.method is not None:
        conclusion = f"{recommendation.method}. Confirm it on your data with `tar-ext compare`."
    else:
        if any(len(summary.settings) >= MIN_SETTINGS for summary in recommendation.evidence):
            reason = "No method reliably beat ERM in the recorded results for this case."
        else:
            reason = "Too few results are recorded for this case to support a method."
        conclusion = f"none. {reason}\nTrain erm, or measure others with `tar-ext compare`."
    return [*paragraphs, f"Recommended method: {conclusion}"]


def _format_evidence(recommendation: Recommendation) -> str:
    rows = []
    for summary in recommendation.evidence:
        means = [gain.mean for gain in summary.settings]
        rows.append(
            [
                summary.method,
                str(len(means)),
                str(summary.wins),
                str(summary.losses),
                format_signed_percent(summary.mean_gain),
                f"{format_signed_percent(min(means))} to {format_signed_percent(max(means))}",
            ]
        )
    header = ["recorded for this case", "settings", "wins", "losses", "points above erm", "range"]
    return format_table(header, rows)


def _format_settings(recommendation: Recommendation) -> str:
    rows = [
        [gain.method, gain.setting, format_signed_percent(gain.mean, gain.margin)]
        for summary in recommendation.evidence
        for gain in summary.settings
    ]
    return format_table(["method", "setting", "points above erm, ± 95 %"], rows)


def _format_fraction(fraction: float) -> str:
    return f"{format_percent(fraction)} %"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"

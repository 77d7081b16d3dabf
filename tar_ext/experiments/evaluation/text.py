"""Formats evaluation reports as sentences and tables."""

from collections.abc import Mapping

from tar_ext.experiments.evaluation.intervals import Estimate
from tar_ext.experiments.evaluation.report import (
    EvaluationReport,
    GroupScore,
    rank_classes,
    rank_groups,
)
from tar_ext.experiments.node_statistics import SPLIT_LABELS
from tar_ext.formatting import format_name, format_percent, format_table

SCORE_LABELS = {
    "roc_auc": "ROC-AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
}
ATTRIBUTE_LABELS = {
    "domain": "domain",
    "degree": "degree",
    "coverage": "label coverage",
    "community": "community",
}
_MAX_LISTED_CLASSES = 5
_UNDEFINED = "undefined"


def format_evaluation(report: EvaluationReport, details: bool) -> str:
    paragraphs = [
        f"Scores on {report.nodes:,} {SPLIT_LABELS[report.split]} nodes in %, with 95 % intervals:",
        _format_scores(report),
        format_verdict(report),
        _format_classes(report, details),
    ]
    if details:
        paragraphs += [_format_all_groups(report, attribute) for attribute in report.groups]
    else:
        paragraphs.append(_format_extreme_groups(report))
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def format_verdict(report: EvaluationReport, subject: str = "The model") -> str:
    """States how the task's metric compares with always predicting one class."""
    label = SCORE_LABELS[report.metric]
    majority = report.majority
    score = report.scores[report.metric]
    baseline = majority.scores[report.metric]
    if score is None or baseline is None:
        return f"{label} is undefined, because all nodes have one class."

    if score.value < baseline:
        relation = "is BELOW"
    elif score.lower <= baseline:
        relation = "is NOT SIGNIFICANTLY ABOVE"
    else:
        relation = "is above"
    verdict = (
        f"{subject} {relation} the majority baseline: {label} {format_percent(score.value)} "
        f"against {format_percent(baseline)} for always predicting "
        f"{format_name(majority.prediction)}."
    )
    fraction = majority.largest_class_fraction
    if report.metric == "accuracy" and fraction > max(baseline, score.value):
        verdict += (
            f"\nIt is BELOW the {format_percent(fraction)} of always predicting "
            f"{format_name(majority.largest_class)}, the largest class of these nodes."
        )
    return verdict


def format_method_evaluations(reports: Mapping[str, EvaluationReport]) -> str:
    """Compares methods, by name, on groups that do not depend on any method's errors."""
    first_report = next(iter(reports.values()))
    score_names = list(first_report.scores)
    attributes = ("degree", "coverage")
    rows = []
    for name, report in reports.items():
        estimates = [report.scores[score_name] for score_name in score_names]
        estimates += [report.groups[attribute][0].score for attribute in attributes]
        rows.append([name, *(_format_value(_get_value(estimate)) for estimate in estimates)])
    baselines = [first_report.majority.scores[score_name] for score_name in score_names]
    baselines += [first_report.groups[attribute][0].baseline for attribute in attributes]
    rows.append([_format_baseline_name(first_report), *map(_format_value, baselines)])

    header = ["test scores (%)", *(SCORE_LABELS[name] for name in score_names)]
    header += [f"lowest {ATTRIBUTE_LABELS[attribute]}" for attribute in attributes]
    verdicts = [
        format_verdict(report, subject=name)
        for name, report in reports.items()
        if not _exceeds_constant_predictions(report)
    ]
    table = format_table(header, rows)
    return "\n".join([table, "", *verdicts]) if verdicts else table


def format_group_name(attribute: str, group: GroupScore) -> str:
    """Quotes the names that contain a user's text."""
    return format_name(group.name) if attribute in ("domain", "community") else group.name


def _exceeds_constant_predictions(report: EvaluationReport) -> bool:
    score = report.scores[report.metric]
    baseline = report.majority.scores[report.metric]
    if score is None or baseline is None or score.lower <= baseline:
        return False
    return report.metric != "accuracy" or score.value >= report.majority.largest_class_fraction


def _format_scores(report: EvaluationReport) -> str:
    baselines = report.majority.scores
    rows = [
        [SCORE_LABELS[name], _format_estimate(estimate), _format_value(baselines[name])]
        for name, estimate in report.scores.items()
    ]
    return format_table(["score", "model", _format_baseline_name(report)], rows)


def _format_classes(report: EvaluationReport, details: bool) -> str:
    classes = report.classes
    label = "class"
    if not details and len(classes) > _MAX_LISTED_CLASSES:
        label = f"weakest of {len(classes):,} classes"
        classes = rank_classes(classes)[:_MAX_LISTED_CLASSES]
    rows = [
        [
            format_name(scores.name),
            f"{scores.nodes:,}",
            _format_estimate(scores.recall),
            _format_estimate(scores.precision),
            _format_estimate(scores.f1),
            "" if scores.mistaken_for is None else format_name(scores.mistaken_for),
        ]
        for scores in classes
    ]
    return format_table([label, "nodes", "recall", "precision", "F1", "mistaken for"], rows)


def _format_extreme_groups(report: EvaluationReport) -> str:
    """Lists the weakest group of each attribute that has several, or returns an empty string."""
    rows = []
    for attribute, groups in report.groups.items():
        ranked_groups = rank_groups(groups)
        if len(ranked_groups) > 1:
            label = f"{ATTRIBUTE_LABELS[attribute]} ({len(groups):,})"
            rows.append([label, *_format_group(attribute, ranked_groups[0])])
    header = ["by (groups)", "weakest group", "nodes", SCORE_LABELS[report.metric], "baseline"]
    return format_table(header, rows) if rows else ""


def _format_all_groups(report: EvaluationReport, attribute: str) -> str:
    header = [ATTRIBUTE_LABELS[attribute], "nodes", SCORE_LABELS[report.metric], "baseline"]
    rows = [_format_group(attribute, group) for group in report.groups[attribute]]
    return format_table(header, rows)


def _format_group(attribute: str, group: GroupScore) -> list[str]:
    return [
        format_group_name(attribute, group),
        f"{group.nodes:,}",
        _format_estimate(group.score),
        _format_value(group.baseline),
    ]


def _format_baseline_name(report: EvaluationReport) -> str:
    return f"always {format_name(report.majority.prediction)}"


def _get_value(estimate: Estimate | None) -> float | None:
    return None if estimate is None else estimate.value


def _format_estimate(estimate: Estimate | None) -> str:
    return _UNDEFINED if estimate is None else estimate.format_percent()


def _format_value(value: float | None) -> str:
    return _UNDEFINED if value is None else format_percent(value)

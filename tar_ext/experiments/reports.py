"""Text reports of runs and comparisons."""

from statistics import fmean

from tar_ext.experiments.results import ComparisonResult, RunResult
from tar_ext.formatting import format_name, format_table

_STABILITY_LABELS = {
    "average_score": "average over test environments",
    "stability_error": "stability error",
}
_NODE_SCORE_LABELS = {
    "train": "training",
    "id_val": "validation, same distribution",
    "id_test": "test, same distribution",
    "val": "validation, shifted",
    "test": "test, shifted",
    "worst_communities": "test, accuracy in the worst quarter of communities",
    **_STABILITY_LABELS,
}
_RANKING_SCORE_LABELS = {"test": "test", **_STABILITY_LABELS}
_ENVIRONMENT_LABELS = {
    "train_environments": "training environment",
    "test_environments": "test environment",
}
_MAX_LISTED_ENVIRONMENTS = 4


def format_node_report(result: RunResult) -> str:
    data = result.config.data
    summary = result.summarize()
    scores = summary["scores"]
    labels = dict(_NODE_SCORE_LABELS)
    # Without a shift, each in-distribution split is the same nodes as the other split.
    is_unshifted = all(scores.get(f"id_{split}") == scores.get(split) for split in ("val", "test"))
    if is_unshifted and data["shift"] not in ("covariate", "concept"):
        del labels["id_val"], labels["id_test"]
        labels |= {"val": "validation", "test": "test"}
    rows = [
        [label, scores[name].format_percent()] for name, label in labels.items() if name in scores
    ]
    if 1 < len(summary["test_environments"]) <= _MAX_LISTED_ENVIRONMENTS:
        for name, score in summary["test_environments"].items():
            rows.append([f"test environment {format_name(name)}", score.format_percent()])

    paragraphs = [_format_title(result), format_table(["nodes", f"{data['metric']} (%)"], rows)]
    if "largest_weight" in scores:
        paragraphs.append(
            f"Effective sample size {scores['effective_sample_size'].mean:,.0f}; "
            f"largest weight {scores['largest_weight'].mean:.2g}."
        )
    paragraphs += _format_undefined_scores(result)
    if not data["comparable"]:
        paragraphs.append("No published result used exactly this data and split.")
    return "\n\n".join(paragraphs)


def format_ranking_report(result: RunResult) -> str:
    data = result.config.data
    summary = result.summarize()
    scores = summary["scores"]
    rows = []
    for name, recall in summary["test_environments"].items():
        ndcg = summary["ndcg_test_environments"][name]
        rows.append(
            [
                f"test environment {format_name(name)}",
                recall.format_percent(),
                ndcg.format_percent(),
            ]
        )
    for name, label in _RANKING_SCORE_LABELS.items():
        if name in scores:
            ndcg = scores[f"ndcg_{name}"]
            rows.append([label, scores[name].format_percent(), ndcg.format_percent()])

    top_k = result.config.settings["top_k"]
    header = ["users", f"Recall@{top_k} (%)", f"NDCG@{top_k} (%)"]
    paragraphs = [_format_title(result), format_table(header, rows)]
    paragraphs += _format_undefined_scores(result)
    if data["new_users"] or data["new_items"]:
        paragraphs.append(
            f"The training split lacks {data['new_users']:,} users, who are not scored, and "
            f"{data['new_items']:,} items, which count as misses."
        )
    return "\n\n".join(paragraphs)


def format_comparison_report(comparison: ComparisonResult) -> str:
    rows = []
    for name, candidate in comparison.candidates.items():
        scores = candidate.run.summarize()["scores"]
        rows.append(
            [
                name,
                candidate.run.config.model_name,
                scores["val"].format_percent(),
                scores["test"].format_percent(),
                "" if candidate.difference is None else candidate.difference.format_percent(),
                f"{fmean(result.seconds for result in candidate.run.seeds):.1f}",
            ]
        )

    data = comparison.data
    difference_label = f"minus {comparison.baseline}, ± 95 %"
    header = ["method", "model", "validation", "test", difference_label, "seconds per seed"]
    paragraphs = [
        f"{data['name']}, {data['shift']}: {data['metric']} in %, mean ± deviation over seeds",
        format_table(header, rows),
    ]
    paragraphs += [f"Skipped {name}: {message}" for name, message in comparison.errors.items()]
    if comparison.unfinished:
        paragraphs.append(
            f"Timed out before finishing {', '.join(comparison.unfinished)}. "
            "Run the same command again to resume."
        )
    return "\n\n".join(paragraphs)


def _format_undefined_scores(result: RunResult) -> list[str]:
    """Returns one sentence for each group of scores that has undefined ones."""
    sentences = []
    for group, names in result.undefined_scores.items():
        listed_names = ", ".join(map(repr, names[:_MAX_LISTED_ENVIRONMENTS]))
        if len(names) > _MAX_LISTED_ENVIRONMENTS:
            listed_names += f" and {len(names) - _MAX_LISTED_ENVIRONMENTS} more"
        sentences.append(
            f"{result.config.data['metric']} is undefined on the "
            f"{_ENVIRONMENT_LABELS.get(group, 'split')} {listed_names}, for lack of samples or of "
            "a second class. No average includes it."
        )
    return sentences


def _format_title(result: RunResult) -> str:
    config = result.config
    return (
        f"{config.data['name']}, {config.data['shift']}: "
        f"{config.method_name} on {config.model_name}, {len(result.seeds)} seed(s)"
    )

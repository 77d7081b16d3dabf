"""Prints the Markdown tables of docs/performance.md from the reports of `tar-ext bench --out`.

python -m benchmarks.kernels.tables [DIRECTORY]
"""

import argparse
import json
from pathlib import Path

from .measure import Measurement
from .report import Report

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"


def format_report(report: Report) -> str:
    """Returns a table with a row per case, and a column per implementation that is no baseline.

    The ratio in a cell is the time of the case's fastest baseline divided by the cell's time.
    """
    rows_by_case: dict[tuple[str, str], list[Measurement]] = {}
    for row in report["rows"]:
        rows_by_case.setdefault((row["workload"], row["case"]), []).append(row)
    columns = dict.fromkeys(
        row["implementation"] for row in report["rows"] if row["category"] != "baseline"
    )
    header = ["Graph", "Case", *columns, "Fastest baseline"]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for (workload, case), rows in rows_by_case.items():
        cells = {row["implementation"]: _format_measurement(row) for row in rows}
        baselines = [row for row in rows if row["category"] == "baseline"]
        baseline_cell = ""
        if baselines:
            name = min(baselines, key=lambda row: row["median_ms"])["implementation"]
            baseline_cell = f"{cells[name]} ({name})"
        line = [workload, case, *(cells.get(column, "") for column in columns), baseline_cell]
        lines.append(f"| {' | '.join(line)} |")
    return "\n".join(lines)


def _format_measurement(row: Measurement) -> str:
    rounded_ms = float(f"{row['median_ms']:.3g}")
    text = f"{rounded_ms:,g} ms, {row['peak_mb']:,.0f} MB"
    if row["category"] == "tar_ext" and row["speedup"] is not None:
        return f"{text} ({row['speedup']:.3g}\N{MULTIPLICATION SIGN})"
    return text


def print_tables(directory: Path) -> None:
    for path in sorted(directory.glob("*.json")):
        report = json.loads(path.read_text())
        if "suite" in report:  # the directory also has the results of other benchmarks
            print(f"## {report['suite']}, on {report['device']}, {report['date']}\n")
            print(format_report(report), end="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", default=RESULTS_DIRECTORY)
    print_tables(parser.parse_args().directory)

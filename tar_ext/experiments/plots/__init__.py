"""Plots of runs, comparisons, evaluations and diagnoses. Importing them loads Matplotlib."""

from tar_ext.experiments.plots.common import save_figure
from tar_ext.experiments.plots.diagnosis import plot_diagnosis
from tar_ext.experiments.plots.evaluation import plot_evaluation
from tar_ext.experiments.plots.training import draw_stability, plot_comparison, save_run_plots

__all__ = [
    "draw_stability",
    "plot_comparison",
    "plot_diagnosis",
    "plot_evaluation",
    "save_figure",
    "save_run_plots",
]

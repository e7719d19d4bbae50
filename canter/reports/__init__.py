"""Runs pooled over seeds: as DataFrames, tables, figures and a web page."""

from canter.reports.results import Results, load_results

__all__ = ["Results", "load_results"]

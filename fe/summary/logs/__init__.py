"""Read log files, and plot and compare runs."""

from fe.summary.logs.log_parse import parse_log_dir, parse_log_file, parse_log_files
from fe.summary.logs.log_plot import plot_logs, visualize_logs

__all__ = ["parse_log_dir", "parse_log_file", "parse_log_files", "plot_logs", "visualize_logs"]

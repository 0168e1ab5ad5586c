"""Plot the trials of a search."""

from fe.search.visualize.plots import (
    plot_cartesian,
    plot_heatmap,
    plot_parallel_coordinates,
    visualize_cartesian,
    visualize_heatmap,
    visualize_parallel_coordinates,
    visualize_search,
)

__all__ = [
    "plot_cartesian",
    "plot_heatmap",
    "plot_parallel_coordinates",
    "visualize_cartesian",
    "visualize_heatmap",
    "visualize_parallel_coordinates",
    "visualize_search",
]

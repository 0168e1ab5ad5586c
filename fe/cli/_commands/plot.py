"""`fe plot SEARCH`."""

import argparse

from fe.cli._errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("search", metavar="SEARCH", help="the JSON file of a search, or its save_dir")
    add("--out", metavar="FILE", help="save the plot, in the format that the suffix names, rather than show it")
    add("--draw", choices=("cartesian", "heatmap", "parallel"), help="the kind of plot (default: the one that suits)")
    add("--title", help="the title (default: the search's name)")
    add("--ignore", nargs="+", metavar="KEY", help="leave these parameters and results out")
    add("--group", nargs="+", action="append", metavar="KEY", help="results that share a panel of a Cartesian plot")
    add("--color-by", "--color_by", metavar="KEY", help="what colours the lines of a parallel plot")


def run(args: argparse.Namespace) -> int:
    """Plot a saved search."""
    from fe.search import visualize
    from fe.summary._figures import need_screen

    if len({args.draw, args.group and "cartesian", args.color_by and "parallel"} - {None}) > 1:
        raise UsageError("--group is for a Cartesian plot alone, and --color-by for a parallel plot alone.")
    if args.out is None:
        need_screen("--out")
    name = {None: "search", "parallel": "parallel_coordinates"}.get(args.draw, args.draw)
    options = {key: value for key, value in (("groups", args.group), ("color_by", args.color_by)) if value}
    draw = getattr(visualize, f"visualize_{name}")
    draw(args.search, title=args.title, ignore_keys=args.ignore, save_path=args.out, **options)
    return 0

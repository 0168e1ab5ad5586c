"""`fe logs PATH...`."""

import argparse

from fe._core.files import as_path


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="log files, or folders of them")
    add("--out", metavar="FILE", help="save the plot, in the format that the suffix names, rather than show it")
    add("--extension", default=".txt", help="how the names of the logs in a folder end (default .txt)")
    add("--recursive", action="store_true", help="search subfolders too")
    add("--include", nargs="+", metavar="KEY", help="draw only these keys")
    add("--ignore", nargs="+", metavar="KEY", help="leave these keys out")
    add("--smooth", type=float, default=0, metavar="SIGMA", help="smooth each curve over about this many points")
    add("--pretty-names", "--pretty_names", action="store_true", help="write epoch_time as Epoch Time")
    add("--group-by", "--group_by", metavar="REGEX", help="average the runs whose file names share the first group")


def run(args: argparse.Namespace) -> int:
    """Plot the runs in the files and folders together."""
    from fe.summary._figures import need_screen
    from fe.summary.logs.log_parse import find_files, read_files
    from fe.summary.logs.log_plot import visualize_logs

    given = [as_path(path) for path in args.paths]
    found = {path: find_files(path, args.extension, args.recursive) for path in given if path.is_dir()}
    paths = [file for path in given for file in found.get(path, [path])]
    summaries = read_files(paths, args.extension, args.group_by, optional=[path for path in paths if path not in given])
    if args.out is None:
        need_screen("--out")
    visualize_logs(summaries, args.out, args.smooth, args.pretty_names, args.ignore, args.include)
    return 0

"""`report`: one HTML page for a run, or a comparison of several."""

import argparse
from pathlib import Path

from maxent_lightning.reporting import write_report


def report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="maxent-lightning report",
        description="Write one self-contained HTML page for a run, finished or not, or a comparison of several.",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's directory, or a folder that holds runs. The others are compared with the first",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="the .html file to write (default: report.html in the run's directory, or comparison.html)",
    )
    options = parser.parse_intermixed_args(arguments)
    print(f"The report is in {write_report(options.runs, options.output)}")

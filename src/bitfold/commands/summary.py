"""bitfold summary"""

from bitfold.files import ARTIFACTS
from bitfold.report.summary import SUMMARIZED, read_metrics, summary
from bitfold.report.text import plain_table


def run() -> None:
    metrics = read_metrics(*SUMMARIZED)
    print(plain_table(["", "Original", "Final"], [figure.cells() for figure in summary(metrics)]))
    print()
    for name in metrics["export"]:
        print(f"Model:  {ARTIFACTS / 'export' / name.replace('_', '-')}")
    print(f"Report: {ARTIFACTS / 'report/index.html'}")

"""Run benchmarks, and exit with 1 if a ratio has fallen behind this kind of CPU's record.

make bench                      # the headline comparisons
make bench ARGS="onnx crashes"  # those that are named
make bench ARGS=--record        # and rewrite the record, docs/performance.md and the chart
"""

import argparse
import pkgutil
import re
import signal
import sys
import time
import traceback

from bench import chart
from bench.processes import ROOT
from bench.record import Record, kind_of_cpu
from bench.report import Report
from bench.sections import FURTHER, HEADLINE
from bench.verdict import Verdict

SECTIONS = HEADLINE | FURTHER
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/speed.png"


def _put_on_the_page(name: str, text: str) -> None:
    marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda marks: f"{marks[1]}{text}\n{marks[2]}", PAGE.read_text()))


def _publish(name: str, report: Report, record: Record) -> None:
    record.save(name, report)
    _put_on_the_page(name, f"{report.for_the_page()}\n\n<sub>{record.cpu}</sub>")
    if bars := record.bars(SECTIONS):
        chart.draw(bars, record.cpu, CHART)


def main() -> int:
    parser = argparse.ArgumentParser(
        "make bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", default=list(HEADLINE), help=", ".join(SECTIONS))
    parser.add_argument("--record", action="store_true", help="keep this run's ratios")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    record, verdict = Record(kind_of_cpu()), Verdict()
    print(f"# {record.cpu}")
    for name in arguments.sections:
        started = time.monotonic()
        try:
            measure = pkgutil.resolve_name(SECTIONS[name])
            report = measure()
            print(f"\n## {name}, in {time.monotonic() - started:.0f} s\n\n{report}", flush=True)
            verdict.add(name, report, record.ratios(name), again=measure)
        except Exception as error:  # the other sections are still worth their minutes
            traceback.print_exc()
            verdict.failures.append(f"{name} did not finish: {error!r:.200}")
            continue
        if arguments.record:
            _publish(name, report, record)
    print(f"\n{verdict}")
    return 1 if verdict.failures else 0


if __name__ == "__main__":
    sys.exit(main())

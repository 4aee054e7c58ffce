"""Run benchmarks, print each figure beside its target, and put the figures in docs/performance.md.

make bench                  # the sections that measure speed
make bench ARGS="crashes kills soak limits abuse"
"""

import argparse
import re
import signal
import sys

from bench import (
    abuse,
    crashes,
    faults,
    graphs,
    kernels,
    limits,
    serving,
    sharing,
    startup,
    stored,
    training,
    transformer,
    wire,
)
from bench.processes import ROOT

SECTIONS = {
    "wire": wire.measure,
    "kernels": kernels.measure,
    "serving": serving.measure,
    "graphs": graphs.measure,
    "transformer": transformer.measure,
    "stored": stored.measure,
    "training": training.measure,
    "startup": startup.measure,
    "sharing": sharing.measure,
    "crashes": crashes.measure,
    "kills": faults.measure_kills,
    "soak": faults.measure_soak,
    "limits": limits.measure,
    "abuse": abuse.measure,
}
PAGE = ROOT / "docs/performance.md"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "sections", nargs="*", metavar="|".join(SECTIONS), default=list(SECTIONS)[:9]
    )
    names = parser.parse_args().sections
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    all_met = True
    for name in names:
        report = SECTIONS[name]()
        print(f"\n## {name}\n\n{report}", flush=True)
        marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        PAGE.write_text(marked.sub(rf"\g<1>{report.for_the_page()}\n\g<2>", PAGE.read_text()))
        all_met &= all(target.is_met for target in report.targets)
    return 0 if all_met else 1


sys.exit(main())

"""What a run found: what got worse, apart from the goals that are still ahead."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bench.record import has_fallen
from bench.report import Report, figure


def _behind(report: Report, recorded: Mapping[str, float]) -> set[str]:
    targets = (target for target in report.targets if target.what in recorded)
    return {target.what for target in targets if has_fallen(target, recorded[target.what])}


@dataclass
class Verdict:
    failures: list[str] = field(default_factory=list)
    goals: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    held: int = 0

    def add(
        self,
        section: str,
        report: Report,
        recorded: Mapping[str, float],
        again: Callable[[], Report],
    ) -> None:
        """A server can be a quarter slower for its whole life, which no quartile shows. So a loss
        counts only if it is there `again`, with new processes."""
        unrecorded, behind = 0, _behind(report, recorded)
        lost = behind and _behind(again(), recorded)
        for target in report.targets:
            line = f"{section}: {target.what}: {target.measured}"
            if not target.is_met:
                misses = self.failures if target.is_required else self.goals
                misses.append(f"{line}; wanted {target.wanted}")
            if target.ratio is None:
                continue
            if target.what in behind and target.what in lost:
                self.failures.append(f"{line}; the record is {figure(recorded[target.what])}")
            elif target.what in behind:
                self.unjudged.append(f"{line}; it held its record in a second run")
            elif not target.ratio.is_steady:
                self.unjudged.append(line)
            elif target.what in recorded:
                self.held += 1
            else:
                unrecorded += 1
        if unrecorded:
            self.unjudged.append(f"{section}: {unrecorded} with no record for this kind of CPU")

    def __str__(self) -> str:
        lists = {
            "Goals not yet met": self.goals,
            "Not judged": self.unjudged,
            "Losses and failures": self.failures,
        }
        parts = ["\n- ".join([f"## {title}\n", *lines]) for title, lines in lists.items() if lines]
        summary = f"{self.held} ratios held their record; {len(self.failures)} losses or failures."
        return "\n\n".join([*parts, summary])

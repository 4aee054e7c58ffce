"""`make bench`'s verdict and its record, on sections whose figures are given."""

import json
import pkgutil
import re
import sys

import pytest

from bench import __main__ as command
from bench.record import Record
from bench.report import Bar, Ratio, Report, at_least, at_most, required

PAGE = "Before\n<!-- race -->\n<!-- end -->\nAfter\n<!-- other -->\nkept\n<!-- end -->\n"


def steady(value):
    return Ratio(value, 0.98 * value, 1.02 * value)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "page.md").write_text(PAGE)
    (tmp_path / "recorded.json").write_text("{}")
    monkeypatch.setattr(command, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(command, "CHART", tmp_path / "chart.png")
    monkeypatch.setattr(command, "Record", lambda cpu: Record(cpu, tmp_path / "recorded.json"))
    monkeypatch.setattr(command, "SECTIONS", {"race": "bench:race", "broken": "bench:nothing"})
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)

    def run(target, *words, cpu="one CPU", bars=(), then=None):
        reports = iter(Report([each], bars=bars) for each in (target, then or target))
        monkeypatch.setattr("bench.race", lambda: next(reports), raising=False)
        monkeypatch.setattr(command, "kind_of_cpu", lambda: cpu)
        monkeypatch.setattr(sys, "argv", ["bench", *words, "race"])
        return command.main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("bounded", "measured", "status"),
    [
        (at_least, steady(1.9), 0),
        (at_least, steady(1.6), 1),
        (at_least, steady(9), 0),
        (at_least, Ratio(1.6, 1.5, 1.9), 0),
        (at_least, Ratio(1, 0.5, 1.5), 1),
        (at_most, steady(2.1), 0),
        (at_most, steady(2.5), 1),
        (at_most, steady(0.5), 0),
    ],
)
def test_only_a_loss_against_the_record_fails(run, bounded, measured, status):
    run(bounded("speed", 3, steady(2)), "--record")
    found, printed = run(bounded("speed", 3, measured))
    assert (found, "the record is 2.00" in printed) == (status, bool(status))


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_a_loss_counts_only_if_a_second_run_shows_it_too(run, first, second):
    run(at_least("speed", 1, steady(2)), "--record")
    first_run, second_run = (at_least("speed", 1, steady(each)) for each in (first, second))
    status, printed = run(first_run, then=second_run)
    assert (status, "held its record in a second run" in printed) == (0, first == 1)


def test_a_goal_is_listed_apart_and_a_promise_fails(run):
    status, printed = run(at_least("speed", 3, steady(2)))
    assert status == 0
    assert "## Goals not yet met\n\n- race: speed: 2.00 (1.96–2.04); wanted ≥ 3" in printed
    assert run(required(at_most("wrong answers", 0, 1)))[0] == 1


def test_another_kind_of_cpu_has_its_own_record(run, tmp_path):
    run(at_least("speed", 1, steady(2)), "--record")
    status, printed = run(at_least("speed", 1, steady(1)), "--record", cpu="another")
    assert (status, "no record for this kind of CPU" in printed) == (0, True)
    assert list(json.loads((tmp_path / "recorded.json").read_text())) == ["one CPU", "another"]


def test_an_unsteady_ratio_is_not_printed_recorded_or_taken_to_meet_a_goal(run, tmp_path):
    run(at_least("speed", 2, steady(3)), "--record")
    _, printed = run(at_least("speed", 2, Ratio(91.7, 1.04, 96.8)), "--record")
    assert "91.7" not in printed + (tmp_path / "page.md").read_text()
    assert "speed: unsteady; wanted ≥ 2" in printed
    assert Record("one CPU", tmp_path / "recorded.json").ratios("race") == {"speed": 3}


def test_only_recording_writes_the_page_and_the_chart(run, tmp_path):
    target, bars = at_least("speed", 1, steady(2)), [Bar("A race", "a peer", steady(2))]
    run(target, bars=bars)
    assert (tmp_path / "page.md").read_text() == PAGE
    run(at_least("speed", 1, steady(7)), "--record")
    run(target, "--record", bars=bars)
    page = (tmp_path / "page.md").read_text()
    table = "| what | measured |\n|---|---|\n| speed | 2.00 (1.96–2.04) |\n\n<sub>one CPU</sub>\n"
    assert page == PAGE.replace("race -->\n", f"race -->\n{table}")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_broken_section_fails_the_run_and_the_rest_go_on(run):
    status, printed = run(at_least("speed", 1, steady(2)), "broken")
    assert (status, "broken did not finish" in printed, "| speed |" in printed) == (1, True, True)


@pytest.mark.slow
def test_every_section_and_every_table_on_the_page_has_its_function():
    assert all(callable(pkgutil.resolve_name(place)) for place in command.SECTIONS.values())
    marks = set(re.findall(r"<!-- (\w+) -->", command.PAGE.read_text()))
    assert marks - {"end"} <= command.SECTIONS.keys()

"""The harness notices a wrong answer, and its figures mean what they say."""

import dataclasses
import re
import time

import pytest
import torch
from harness import __main__ as runner
from harness import chart, report, timing
from harness.bench import Bench
from harness.case import Race

TABLE = torch.arange(60.0).reshape(20, 3)
IDS = torch.tensor([4, 19, 4])


def check(ours, **race):
    timing.check(Bench(), Race(ours, inputs=lambda: IDS, **race))


@pytest.mark.parametrize(
    "spoil", [lambda rows: rows[:-1], torch.Tensor.double, lambda rows: rows + torch.eye(3) / 1e3]
)
def test_any_difference_between_answers_stops_the_case(spoil):
    right, wrong = TABLE.__getitem__, lambda ids: spoil(TABLE[ids])
    check(right, peers={"peer": right}, expected=right, ceilings={"copy": wrong})
    with pytest.raises(timing.WrongAnswer, match="peer disagrees with hostgather"):
        check(right, peers={"peer": wrong})
    with pytest.raises(timing.WrongAnswer, match="hostgather disagrees with the expected"):
        check(wrong, expected=right)
    with pytest.raises(timing.WrongAnswer, match="no peer"):
        check(right)


def test_answers_in_one_buffer_are_told_apart():
    out = torch.empty(3)
    with pytest.raises(timing.WrongAnswer):
        check(lambda _: out.fill_(1), peers={"peer": lambda _: out.fill_(2)})


def test_writers_start_from_the_same_rows_and_must_change_them():
    table = TABLE.clone()

    def adding(amount):
        return lambda ids: table.index_add_(0, ids, torch.full((3, 3), amount))

    check(adding(1.0), peers={"peer": adding(1.0)}, writes=table)
    assert table.equal(TABLE)
    for ours, theirs in [(1.0, 2.0), (0.0, 0.0)]:
        with pytest.raises(timing.WrongAnswer):
            check(adding(ours), peers={"peer": adding(theirs)}, writes=table)


@pytest.mark.parametrize("back_to_back", [False, True])
def test_framework_work_comes_before_each_call_and_is_not_timed(back_to_back, monkeypatch):
    bench, events = Bench(is_tiny=True), []
    monkeypatch.setattr(time, "perf_counter", lambda: len(events))
    monkeypatch.setattr(bench, "do_framework_work", lambda: events.append("work"))

    def call(_):
        events.append("call")
        return 0

    race = Race(call, {"peer": call}, back_to_back=back_to_back)
    assert timing.measure(bench, race) == {"hostgather": 1, "peer": 1}
    assert events[2:] == (["call"] if back_to_back else ["work", "call"]) * 2


SECONDS = {"hostgather": 0.002, "slow": 0.01, "quick": 0.001, "copy": 0.0005}
RESULT = report.Result("g.c", {}, "Work", seconds=SECONDS, ceilings=["copy"], nbytes=10**7)


def test_a_row_leads_with_the_fastest_peer_and_marks_a_loss():
    row = "| Work | 2.0 ms, 5.0 GB/s | quick | **0.50** | slow 5.0; copy 0.25 |"
    assert report.row(RESULT) == row
    faster = dataclasses.replace(RESULT, seconds=SECONDS | {"hostgather": 0.000125})
    assert report.table([RESULT, faster] * 2).endswith("of those 4* | | | 2.0 | |")


def test_publishing_replaces_one_table():
    page = "a\n<!-- table x -->\nold\n<!-- end -->\nb\n<!-- table y -->\nkept\n<!-- end -->\n"
    assert report.put_in_page(page, "x", "new") == page.replace("old", "\nnew\n")
    with pytest.raises(LookupError, match="table z"):
        report.put_in_page(page, "z", "new")


def test_the_chart_is_drawn(tmp_path):
    seconds = {"hostgather": 0.001, "`peer`": 0.002}
    settings = [{"memory": memory, "ids": 2048} for memory in ("owned", "borrowed")]
    results = [dataclasses.replace(RESULT, settings=one, seconds=seconds) for one in settings]
    chart.draw(results, tmp_path / "chart.svg")
    assert "2,048" in (tmp_path / "chart.svg").read_text()


def test_the_page_has_a_place_for_every_group_on_the_cpu():
    places = re.findall(r"<!-- table (\w+) -->", runner.PAGE.read_text())
    assert set(places) == set(runner.GROUPS) - {"link", "models"}


def test_a_gpu_table_is_replaced_only_if_all_its_cases_ran():
    page = "<!-- table gpu g.b g.a -->\nold\n<!-- end -->\n<!-- table gpu g.a g.c -->\nkept\n<!-- end -->"
    results = [report.Result(f"g.{name}", {}, name, text="1") for name in "ab"]
    rows = f"\n{report.TEXT_HEADING}\n| b | 1 |\n| a | 1 |\n"
    assert report.put_gpu_tables_in_page(page, results) == page.replace("old", rows)

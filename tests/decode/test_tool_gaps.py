import math

import pytest

from warmturn.decode.tool_gaps import COLD_SECONDS, MAX_SECONDS, MAX_TOOLS, ToolGaps


def learned(**gaps):
    learner = ToolGaps()
    for tool, seconds in gaps.items():
        for gap in seconds:
            learner.observe_gap(tool, gap)
    return learner


def test_a_cold_start_is_generous():
    assert learned(ls=[0.1] * 3).seconds("ls", benefit=1, pressure=1) == COLD_SECONDS >= 30


def test_each_tool_gets_its_own_time():
    learner = learned(ls=[0.1, 0.2] * 20, test=[8, 10] * 20)
    assert 0.2 < learner.seconds("ls", 1, 0) < 0.5
    assert 10 < learner.seconds("test", 1, 0) < 15


@pytest.mark.parametrize(
    ("benefit", "pressure", "covers"), [(2, 0, 40), (2, 0.5, 1), (400, 0.5, 40), (0.4, 0.5, 0)]
)
def test_a_tail_is_covered_only_while_it_is_worth_its_memory(benefit, pressure, covers):
    seconds = learned(f=[1, 1, 1, 40] * 20).seconds("f", benefit, pressure)
    assert covers <= seconds <= 1.4 * covers


def test_old_samples_fade():
    def seconds(gaps):
        return learned(f=gaps).seconds("f", benefit=10, pressure=1)

    assert seconds([5] * 70 + [1] * 58) < 2 < seconds([1] * 58 + [5] * 70)


def test_calls_that_are_never_answered_earn_no_pin():
    learner = learned(never=[math.inf] * 20, slow=[MAX_SECONDS - 1] * 20)
    assert (learner.seconds("never", 5, 0), learner.seconds("slow", 5, 0)) == (0, MAX_SECONDS)


def test_under_pressure_a_rare_tool_borrows_from_the_others():
    learner = learned(common=[0.5] * 100)
    assert learner.seconds("rare", 1, 0) == COLD_SECONDS
    assert 0.5 < learner.seconds("rare", 1, 0.5) < 1


def test_the_table_of_tools_is_bounded():
    learner = learned(first=[1] * 20)
    assert learner.seconds("first", 1, 0) < COLD_SECONDS
    for number in range(MAX_TOOLS):
        learner.observe_gap(str(number), 1)
    assert learner.seconds("first", 1, 0) == COLD_SECONDS


def test_predictability_is_high_when_jobs_are_alike():
    alike, varied = ToolGaps(), ToolGaps()
    for turns in [2] * 16 + [4] * 8 + [8] * 4 + [16] * 2 + [40]:
        alike.observe_job(8)
        varied.observe_job(turns)
    assert alike.predictability == pytest.approx(1)
    assert varied.predictability < 0.3

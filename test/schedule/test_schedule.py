import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fe.schedule import EpochScheduler, RepeatScheduler, cosine_decay


def test_an_epoch_scheduler_holds_each_value_until_the_next():
    scheduler = EpochScheduler({5: None, 2: "a", 3: "b"})
    assert [scheduler.get_current_value(epoch) for epoch in range(1, 7)] == [None, "a", "b", "b", None, None]


def test_a_repeat_scheduler_goes_round():
    assert [RepeatScheduler(["a", None, "c"]).get_current_value(epoch) for epoch in range(1, 6)] == [
        "a",
        None,
        "c",
        "a",
        None,
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: EpochScheduler({0: 1}),
        lambda: EpochScheduler({"1": 1}),
        lambda: EpochScheduler([1]),
        lambda: RepeatScheduler([1]),
    ],
)
def test_bad_schedules(make):
    with pytest.raises((TypeError, ValueError), match="Scheduler"):
        make()


def test_cosine_decay():
    rates = [cosine_decay(time, 4, 1.0, min_lr=0.0, start=3) for time in range(1, 9)]
    assert rates == pytest.approx([1, 1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2, 0, rates[2], 0.5])
    assert cosine_decay(1, 4, 1.0, start=4, warmup=True) == 0.25
    with pytest.raises(ValueError, match="cycle_multiplier"):
        cosine_decay(1, 4, 1.0, start=9, cycle_multiplier=0.5)


@given(length=st.integers(2, 500), multiplier=st.integers(1, 5), cycles=st.integers(1, 8))
def test_each_cycle_ends_exactly_at_the_minimum_and_then_restarts(length, multiplier, cycles):
    end = sum(length * multiplier**cycle for cycle in range(cycles))
    assert cosine_decay(end, length, 1.0, 0.01, cycle_multiplier=multiplier) == 0.01
    assert cosine_decay(end + 1, length, 1.0, 0.01, cycle_multiplier=multiplier) > 0.5

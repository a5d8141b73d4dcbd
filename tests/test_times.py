"""Dates and times of day, as people type them."""

import datetime
import time

import pytest

from dsw_agent.cli import times
from dsw_agent.errors import UsageError

SUNDAY_NOON = "2030-03-31 12:00+02:00"  # summer time began at 02:00


@pytest.fixture(autouse=True)
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def parse(text, ahead=False, near=SUNDAY_NOON):
    at = times.parse("--at", text, datetime.datetime.fromisoformat(near).timestamp(), ahead, "no")
    return datetime.datetime.fromtimestamp(at).astimezone().isoformat(" ", "minutes")


@pytest.mark.parametrize(
    "text",
    [
        *("2030-03-29 21:00", "2030-03-29T21:00:00", "2030/3/29 9pm", "2030.03.29 9:00 PM"),
        *("2030-03-29T20:00Z", "2030-03-29 20:00 UTC", "2030-03-30 04:00:00.250+08:00"),
        *("2030-03-29 16:30 -0330", "20300329 21:00", " Mar 29, 2030 at 9pm ", "29th March 21:00"),
        *("friday 21:00", "Fri 9pm", "2030年3月29日 21\uff1a00", "3月29日21:00"),
    ],
)
def test_one_instant_is_read_however_it_is_typed(text):
    assert parse(text) == "2030-03-29 21:00+01:00"


@pytest.mark.parametrize(
    ("text", "last", "next_"),
    [
        ("13:00", "2030-03-30 13:00+01:00", "2030-03-31 13:00+02:00"),
        ("9:00", "2030-03-31 09:00+02:00", "2030-04-01 09:00+02:00"),
        ("12am", "2030-03-31 00:00+01:00", "2030-04-01 00:00+02:00"),
        ("sunday", "2030-03-31 00:00+01:00", "2030-04-07 00:00+02:00"),
        ("Dec 24", "2029-12-24 00:00+01:00", "2030-12-24 00:00+01:00"),
    ],
)
def test_what_is_left_out_is_the_nearest_in_the_direction_asked(text, last, next_):
    assert (parse(text), parse(text, ahead=True)) == (last, next_)


def test_yesterday_is_counted_from_today():
    assert parse("Yesterday 18:00").startswith(
        f"{datetime.date.today() - datetime.timedelta(1)} 18:00"
    )


@pytest.mark.parametrize(
    "text", ["25:00", "13pm", "8h", "", "6", "2030-02-30", "ma 3", "09:00 CST", "9" * 1000]
)
def test_what_is_no_time_is_refused_briefly(text):
    with pytest.raises(UsageError, match=r"^--at: .{2,102} is not a time"):
        parse(text)


@pytest.mark.parametrize("text", ["01/02/2030", "1.2.30 09:00", "03-04"])
def test_the_order_of_day_and_month_is_not_guessed(text):
    with pytest.raises(UsageError, match="Give the year first"):
        parse(text)

"""Dates and times of day, as people type them. They are local unless they name a zone."""

import datetime
import re
import unicodedata
from datetime import date, timedelta

from dsw_agent.errors import UsageError

_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_CLOCK = re.compile(
    r"(?:^|(?<=\d)t|(?<=日)| (?:at )?)(?P<hour>\d\d?)(?=:| ?[ap]m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)? ?(?P<half>[ap]m)? ?"
    r"(?P<zone>z|utc|(?:utc)?(?P<zone_hours>[+-]\d\d?):?(?P<zone_minutes>[0-5]\d)?)?$"
)
_DATES = (
    r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
    r"(?P<year>20\d\d)(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<month>\d\d?)月(?P<day>\d\d?)日",
    r"(?P<month>[a-z]{3,})\.? (?P<day>\d\d?)(?:st|nd|rd|th)?(?: (?P<year>\d{4}))?",
    r"(?P<day>\d\d?)(?:st|nd|rd|th)? (?P<month>[a-z]{3,})\.?(?: (?P<year>\d{4}))?",
)
_MAX_CHARACTERS = 100


def parse(flag: str, text: str, near: float, ahead: bool, advice: str) -> float:
    """Unix time. Of those that the text can mean, the first after `near`, or the last before it."""
    if re.match(r"\s*\d\d?([-/.])\d\d?(\1\d{2,4})?(\s|$)", text):
        advice = f"it can be day first or month first. Give the year first, as in {date.today()}"
    try:
        instants = _instants(text, near)
    except (ValueError, OverflowError):
        raise UsageError(f"{flag}: {text[:_MAX_CHARACTERS]!r} is not a time: {advice}.") from None
    if ahead:
        return min((at for at in instants if at > near), default=instants[-1])
    return max((at for at in instants if at <= near), default=instants[0])


def _instants(text: str, near: float) -> list[float]:
    words = " ".join(unicodedata.normalize("NFKC", text).lower().replace(",", " ").split())
    if not 0 < len(words) <= _MAX_CHARACTERS:
        raise ValueError(text)
    clock = datetime.time()
    if found := _CLOCK.search(words):
        words, clock = words[: found.start()], _clock(found)
    around = datetime.datetime.fromtimestamp(near, clock.tzinfo).date()
    today = datetime.datetime.now(clock.tzinfo).date()
    days = [today + timedelta(_DAYS[words])] if words in _DAYS else _days(words, around)
    # Each through the local calendar, so that it is right across a change to summer time.
    return [datetime.datetime.combine(day, clock).timestamp() for day in days]


def _clock(found: re.Match[str]) -> datetime.time:
    hour, zone = int(found["hour"]), None
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(found[0])
        hour = hour % 12 + 12 * (found["half"] == "pm")
    if found["zone"]:
        hours = found["zone_hours"] or "+0"
        minutes = hours[0] + (found["zone_minutes"] or "0")
        zone = datetime.timezone(timedelta(hours=int(hours), minutes=int(minutes)))
    second, microsecond = divmod(int(float(found["second"] or 0) * 1e6), 10**6)
    return datetime.time(hour, int(found["minute"] or 0), second, microsecond, zone)


def _days(words: str, around: date) -> list[date]:
    """Those near `around` that the words can mean, in order."""
    nearby = [around + timedelta(days) for days in range(-7, 8)]
    if not words:
        return nearby
    if weekday := _number(words, _WEEKDAYS):
        return [day for day in nearby if day.isoweekday() == weekday]
    for pattern in _DATES:
        if found := re.fullmatch(pattern, words):
            month, year = found["month"], found.groupdict().get("year")
            number = int(month) if month.isdecimal() else _number(month, _MONTHS)
            years = [int(year)] if year else range(around.year - 1, around.year + 2)
            return [date(each, number, int(found["day"])) for each in years]
    raise ValueError(words)


def _number(word: str, names: tuple[str, ...]) -> int:
    """From 1, by three letters or more. 0 if it is none of them."""
    found = (number for number, name in enumerate(names, 1) if name.startswith(word))
    return next(found, 0) if len(word) > 2 else 0

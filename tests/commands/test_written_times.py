"""Times as people and programs write them, in `manx replay` and in the model's arrivals."""

import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from support import manx
from support.model import IDEAL, SERVICE, simulate, write

START = datetime(2024, 5, 31, 23, 40, tzinfo=UTC)
SECONDS = [0, 61, 907, 1234, 4321]
MOMENTS = [START + timedelta(seconds=it) for it in SECONDS]


def stamped(pattern):
    return lambda at: at.strftime(pattern)


def serial(at):
    return at.timestamp() / 86400 + 25569


def elapsed(at):
    return (at - START).total_seconds()


def in_a_zone(at):
    return at.astimezone(timezone(timedelta(hours=at.second % 5 - 2, minutes=30)))


def swapped(text):
    return text.translate(str.maketrans(",.", ".,"))


FORMS = {
    "date serials": ("time", lambda at: f"{serial(at):.10f}"),
    "short date serials": ("Time (days)", lambda at: f"{serial(at):.8f}"),
    "date serials with commas": ("time;n", lambda at: swapped(f"{serial(at):.10f};1")),
    "seconds that look like serials": ("time_s", lambda at: 45000 + elapsed(at)),
    "epoch ms": ("timestamp", lambda at: int(at.timestamp() * 10**3)),
    "epoch us": ("", lambda at: int(at.timestamp()) * 10**6),
    "epoch ns": ("ts", lambda at: int(at.timestamp()) * 10**9),
    "named ms": ("timeMs", lambda at: int(elapsed(at) * 1000)),
    "numpy's": ("# time (ms)", lambda at: f"{elapsed(at) * 1000:.18e}"),
    "scientific": ("time", lambda at: f"{at.timestamp():.9E}"),
    "thousands": ("time", lambda at: f'"{at.timestamp():,.0f}"'),
    "unquoted thousands": ("time", lambda at: f"{elapsed(at):,.1f}"),
    "German thousands": ("time;n", lambda at: swapped(f"{elapsed(at):,.2f};1")),
    "French thousands": ("time", lambda at: swapped(f"{elapsed(at):_.1f}").replace("_", "\u202f")),
    "Swiss thousands": ("time", lambda at: f"{elapsed(at):,.0f}".replace(",", "'")),
    "kept as text": ("time", lambda at: f'="{elapsed(at)}"'),
    "with units": ("time", lambda at: f"{elapsed(at) * 1000:.0f} ms"),
    "elapsed": ("time", lambda at: at - START),
    "blanks between cells": ("time size", lambda at: f"  {elapsed(at):.1f}   200"),
    "after an index": (",time", lambda at: f"{MOMENTS.index(at)},{at}"),
    "offsets": ("time", lambda at: in_a_zone(at).isoformat()),
    "compact": ("time", stamped("%Y%m%d%H%M%S")),
    "American": ("time", stamped("%-m/%-d/%Y %-I:%M:%S %p")),
    "British": ("time", stamped("%d/%m/%y %H:%M:%S")),
    "German": ("time", stamped("%d.%m.%Y %H:%M:%S")),
    "Japanese": ("time", stamped("%Y年%-m月%-d日 %H:%M:%S")),
    "slashes": ("time", stamped("%Y/%m/%d %H:%M:%S.000")),
    "spelled": ("time", stamped('"%B %-d, %Y at %-I:%M:%S\u202f%p"')),
    "Oracle's": ("time", stamped("%d-%b-%y %H:%M:%S")),
    "mail": ("time", lambda at: in_a_zone(at).strftime('"%a, %d %b %Y %H:%M:%S %z"')),
    "Apache's": ("", stamped("[%d/%b/%Y:%H:%M:%S +0000]")),
    "date's": ("", stamped("%a %b %e %H:%M:%S CEST %Y")),
    "Go's": ("time", lambda at: in_a_zone(at).strftime("%F %T.%f %z XST")),
    "two columns": ("Date,Time", stamped("%F,%T")),
    "two columns apart": ("Date,size,Time", stamped("%F,7,%T")),
    "a start date": ("Start Date,Time", stamped("%F,%T")),
    "a day": ("day,Time", stamped("%F,%T")),
    "a date by another name": ("Time,Datum", stamped("%T,%d.%m.%Y")),
    "a needless date": ("date,time", lambda at: f"{at:%F},{at.timestamp()}"),
    "after a number": ("size,timestamp", lambda at: f"{at.minute},{elapsed(at)}"),
}


def table(heading, cells):
    return "".join(f"{line}\n" for line in [heading, *cells])


def replayed(folder, text):
    done = manx("replay", write(folder, text, "times.csv"), "--simulate", "--json")
    return json.loads(done.stdout)["keep-alive"]


def modelled_rate(folder, text):
    write(folder, text, "times.csv")
    recorded = {"load__arrivals": "recorded", "load__file": "times.csv", "run__requests": 200}
    (case,) = simulate(write(folder, IDEAL), **recorded)
    return case["server"]["requests_per_second"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("plain"), table("time", SECONDS)
    return replayed(folder, text), pytest.approx(modelled_rate(folder, text), rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_time_reads_the_same_however_it_is_written(tmp_path, plain, form):
    heading, written = FORMS[form]
    text = table(heading, map(written, MOMENTS))
    assert (replayed(tmp_path, text), modelled_rate(tmp_path, text)) == plain


@pytest.mark.parametrize(
    "rows",
    [
        ["20240530,120000", "20240531,130000"],
        ["45443,0.5", "45443,0.75", "45444,0.25"],
        ["2024-05-30,0.5", "2024-05-30,0.75"],
    ],
)
def test_a_date_beside_an_unclear_time_is_not_ignored(tmp_path, rows):
    file = write(tmp_path, table("date,time", rows), "times.csv")
    scenario = write(tmp_path, "load = { arrivals = 'recorded', file = 'times.csv' }\n" + SERVICE)
    for command in (("replay", file, "--simulate"), ("model", "run", scenario)):
        assert "for the date in column 1" in manx(*command, check=False).stderr


def test_one_minute_is_singular(tmp_path):
    assert "for 1 minute." in manx("replay", write(tmp_path, "0\n9", "t.csv"), "--simulate").stdout


def test_a_heading_says_whether_the_day_or_the_month_is_first(tmp_path):
    cells = ["01/02/2024 10:00", "01/03/2024 10:00"]
    for order, days in (("mm/dd/yyyy", 1), ("dd/mm/yyyy", 29)):
        dated = replayed(tmp_path, table(f"time ({order})", cells))
        assert dated == replayed(tmp_path, table("time", [0, days * 86400]))


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("duration_ms", "900000"),
        ("Duration (min)", "15"),
        ("duration", "15m"),
        ("duration", "0:15:00"),
        ("duration", "PT900S"),
    ],
)
def test_a_duration_has_its_unit_in_its_heading_or_its_cell(tmp_path, heading, cell):
    """The second call ends at 1000 s, so it began while the first was still kept alive."""
    text = table(f"app,func,end_timestamp,{heading}", ["a,f,0,0", f"a,f,1000,{cell}"])
    assert replayed(tmp_path, text) == {"cold_starts": 1, "memory_mib_seconds": 2 * 60 * 128}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#DIV/0!\n1\n2", 'line 1: column 1 has "#DIV/0!"'),
        ("1O\n1\n2", 'line 1: column 1 has "1O"'),
        ("0,5\n1\n1,5", "give its columns a heading"),
        ("2024-05-31 12:00:00,250\n2024-05-31 12:00:01,500", "give its columns a heading"),
    ],
)
def test_the_model_loses_no_part_of_a_list_with_no_heading(tmp_path, text, words):
    write(tmp_path, text, "times.csv")
    scenario = write(tmp_path, "load = { arrivals = 'recorded', file = 'times.csv' }\n" + SERVICE)
    assert words in manx("model", "run", scenario, check=False).stderr

"""The shipped governor and coordinator, in simulated racks."""

import json

import pytest
from support import manx

SHORT = ("weeks=2", "racks=1")


def model(*arguments, changes=()):
    sets = [part for change in changes for part in ("--set", change)]
    return json.loads(manx("model", *arguments, "--json", *sets, timeout=600).stdout)


# One week has too few capping events for a close ratio.
@pytest.mark.parametrize(
    ("changes", "ratio"), [(SHORT, 2), pytest.param((), 10, marks=pytest.mark.full)]
)
def test_it_is_capped_far_less_than_naive_and_grants_more_with_feedback(changes, ratio):
    rows = model("boost", changes=changes)
    assert {row["tier"] for row in rows} == {"model"}
    high = {row["policy"]: row for row in rows if row["power"] == "high"}
    assert list(high) == ["central", "naive", "no-feedback", "no-warning", "shipped"]
    assert high["naive"]["capping_events"] >= ratio * max(high["shipped"]["capping_events"], 1)
    assert high["shipped"]["granted_percent"] >= high["no-feedback"]["granted_percent"]
    assert all(row["success_percent"] > 95 for row in rows if row["power"] == "low")


def test_its_rows_join_the_reproduction():
    first, *_ = model("reproduce", "--only", "smartoclock", changes=[f"rack.{it}" for it in SHORT])
    assert (first["metric"], round(first["paper"])) == ("fewer-caps-than-naive", 19)
    assert first["same_direction"]


@pytest.mark.parametrize(
    ("change", "reason"), [("weeks=1", "from 2 to 52"), ("week=2", "keys are")]
)
def test_bad_settings_are_refused(change, reason):
    assert reason in manx("model", "boost", "--set", change, check=False).stderr

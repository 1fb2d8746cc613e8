"""Paths in traces: repeated keys, wildcards, keys with dots, and paths that could never match."""

import json
import random

import pytest
from support.flow import (
    complaint,
    failure,
    message_class,
    open_flow,
    order_schema,
    through,
    unseal,
)

CARDS = {"items": [{"card": "1", "n": 1}, {"n": 2}, 3, {"card": "4"}]}


@pytest.fixture
def flow():
    with open_flow() as flow:
        yield flow


@pytest.fixture
def trace_of(tmp_path):
    def trace_of(*steps):
        (tmp_path / "test.flow").write_text("\n".join(steps))
        return tmp_path / "test.flow"

    return trace_of


@pytest.fixture
def edited(trace_of):
    """Gives the text that the command prints, in which a repeated key would show."""

    def edited(text, *steps):
        data = text if isinstance(text, str) else json.dumps(text)
        return through(trace_of("parse json", *steps, "serialize json"), data.encode()).decode()

    return edited


def compact(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize(
    "text",
    [
        '{"user": {"password": "a", "password": "b", "id": 1}}',
        '{"user": {"password": "a"}, "user": {"password": "b", "id": 1}}',
        '{"user": {"pass\\u0077ord": "a", "id": 1, "password": "b"}}',
        '{"user.password": "a", "user": {"id": 1}}',
    ],
)
def test_drop_leaves_no_spelling_of_a_field(edited, text):
    assert edited(text, "drop user.password") == '{"user":{"id":1}}'


def test_every_step_sees_the_one_value_that_the_next_reader_will(edited):
    text = '{"role": "admin", "role": "guest"}'
    assert edited(text) == '{"role":"guest"}'
    assert edited(text, "set role=none") == '{"role":"none"}'
    assert edited(text, "base64 field=role").count("role") == 1


def test_repeated_keys_read_as_in_python(edited):
    dice = random.Random(1)
    keys = ["", "a", "12345678", "123456789", *(f"key {number}" for number in range(300))]
    sizes = [*range(12), 63, 64, 65, 2000]
    maps = [",".join(f'"{dice.choice(keys[:n])}":[{at}]' for at in range(n)) for n in sizes]
    text = "[" + ",".join("{" + it + "}" for it in maps) + "]"
    found = json.loads(edited(text), object_pairs_hook=sorted)
    assert found == [sorted(it.items()) for it in json.loads(text)]


@pytest.mark.parametrize(
    ("step", "given", "expected"),
    [
        ("drop items.*.card", CARDS, {"items": [{"n": 1}, {"n": 2}, 3, {}]}),
        ("drop items.*", CARDS, {"items": []}),
        ("drop items.0 items.1 items.3.card", CARDS, {"items": [3, {}]}),
        ("drop *.card", {"a": {"card": 1}, "b": [1], "card": 2}, {"a": {}, "b": [1], "card": 2}),
        ("drop *.*.x", [[{"x": 1, "y": 2}], []], [[{"y": 2}], []]),
        ("drop a.*.c", {"a.0.c": 1, "a.0.d": 2, "a.b": {"c": 3}}, {"a.0.d": 2, "a.b": {}}),
        ("drop a.*.c", {"b": 1}, {"b": 1}),
        ("drop a", "5", 5),
        ("drop *.pin", {"user.pin": 1, "a.b": {"pin": 2}}, {"a.b": {}}),
        ("drop *.b.c", {"a.b": {"c": 1, "b": {"c": 2}}}, {"a.b": {"b": {}}}),
        ("drop pin *.pin", {"pin": 1}, {}),
        ("encrypt field=items.*.crad", CARDS, CARDS),
        ("parse json field=*.a.b", [{"a": {"b": "1"}}, {}, 3], [{"a": {"b": 1}}, {}, 3]),
        ("base64 field=*.card", [{"n": 1}], [{"n": 1}]),
        (r"drop a\.b", {"a.b": 1, "a": {"b": 2}}, {"a": {"b": 2}}),
        (r"drop \* 'a\[0\]'", {"*": 1, "a[0]": 2, "b": 3}, {"b": 3}),
        ("set a.*.x:=0", {"a": [{"x": 1}, {}]}, {"a": [{"x": 0}, {"x": 0}]}),
        ("set a.*.x:=0", {}, {}),
        (r'set "a\.b=c"', {}, {"a.b": "c"}),
        ("parse json field=*.*", {"a": ["1", "[2]"], "b": []}, {"a": [1, [2]], "b": []}),
    ],
)
def test_paths_name_every_field_that_they_should(edited, step, given, expected):
    assert edited(given, step) == compact(expected)


def test_a_condition_holds_if_any_item_passes(edited):
    for test, holds in (
        ("items.*.n > 1", True),
        ("items.*.n > 2", False),
        ("none.*.n == 0", False),
    ):
        assert ("held" in edited(CARDS, f"if {test}", "set held=1", "end")) == holds


@pytest.mark.parametrize("settings", [{}, {"inline_bytes": 0}])
def test_a_stage_works_on_each_field_of_a_wildcard(settings):
    value = {"a": [{"card": b"%d" % number * number, "n": number} for number in range(200)], "z": 1}
    steps = ("gzip", "crc", "encrypt"), ("decrypt", "check-crc", "gunzip")
    with open_flow(**settings) as flow:
        there, back = (flow.define(it[0], *(f"{s} field=a.*.card" for s in it)) for it in steps)
        there.submit(value)
        sealed = flow.wait().value
        assert all(unseal(item["card"]).startswith(b"\x1f\x8b") for item in sealed["a"])
        assert back.run(sealed) == value
        sealed["a"][100]["card"] = bytes(40)
        assert "tag does not match" in str(failure(back, sealed))
        assert back.run({"a": []}) == {"a": []}


def test_the_binding_keeps_an_escaped_dot_and_the_last_of_a_key(flow):
    assert flow.define("dot", r"drop a\.b").run({"a.b": 1, "a": {"b": 2}}) == {"a": {"b": 2}}
    assert flow["to-json"].run({1: "first", "1": "last"}) == b'{"1":"last"}'


def test_wrap_makes_the_field_that_its_path_names(trace_of):
    assert through(trace_of("wrap a.b", "take a.b"), b"kept") == b"kept"


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("drop items[*].card", "items are written"),
        ("drop items[0]", "items are written"),
        ("drop $.user.password", "with dots between"),
        ("drop /user/password", "with dots between"),
        ("drop .user", "a dot with no name"),
        ("drop user..password", "a dot with no name"),
        ("drop user.", "a dot with no name"),
        ("drop **.password", "a whole name"),
        ("drop pass*", "a whole name"),
        ("drop a,b", "a space goes between"),
        ("drop a; drop b", "a line of its own"),
        ("drop field=a", "no such option"),
        ("drop " + ".".join("a" * 65), "at most 64"),
        ("set a[0]=1", "items are written"),
        ("encrypt field=items[].card", "items are written"),
        ("if items[0].n > 1\nend", "items are written"),
        ("take items.*", "needs one field"),
        ("balance by=*", "needs one field"),
        ("balance by=@method", "only `if`"),
        ("dispatch by=a 1=to-json 1=copy", "given twice"),
    ],
)
def test_a_path_that_means_nothing_is_refused_with_its_line(trace_of, step, words):
    said = complaint("show", trace_of("parse json", step))
    assert "test.flow:2" in said
    assert words in said


@pytest.mark.parametrize(
    ("step", "given", "words"),
    [
        ("drop items.card", CARDS, "write `*.card`"),
        ("drop items.*.card", {"items": {"card": "1", "more": {}}}, "leave out the `*`"),
        ("base64 field=items.*.card", {"items": {"card": "1"}}, "leave out the `*`"),
        ("if items.*.card\nend", {"items": {"card": "1"}}, "leave out the `*`"),
        ("base64 field=*.card", {"user.card": "1"}, "is one key here"),
        ("drop items.-1", CARDS, "in a list"),
        ("drop *.card", [[{"card": 1}]], "write `*.card`"),
        ("if items.card\nend", CARDS, "write `*.card`"),
        ("take items.card", CARDS, "write `*.card`"),
        ("balance by=items.n", CARDS, "write `*.n`"),
        ("if user.banned\nend", {"user.banned": True}, "is one key here"),
        ("take a.b.c", {"a": {"b.c": "x"}}, "is one key here"),
        ("set a.*.b.c=1", {"a.0.b.c": "x"}, "is one key here"),
    ],
)
def test_a_path_that_misses_what_it_meant_fails_the_request(trace_of, step, given, words):
    assert words in complaint("run", trace_of("parse json", step), data=json.dumps(given).encode())


@pytest.fixture
def typed(tmp_path):
    return f"schema={order_schema(tmp_path)} type=shop.Order"


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("drop crad", "shop.Order has no field `crad`"),
        ("drop customerName", "its name here is customer_name"),
        ("drop lines.name", "put `*` or an index"),
        ("if card.number\nend", "holds nothing that has fields"),
        ("encrypt field=lines.*.gift.crad", "has no field `crad`"),
    ],
)
def test_a_path_that_the_schema_lacks_is_refused(trace_of, typed, step, words):
    assert words in complaint("show", trace_of(f"parse protobuf {typed}", step))


def test_protobuf_loses_every_copy_of_a_dropped_field(trace_of, typed, tmp_path):
    order = message_class(tmp_path / "shop.pb", "shop.Order")
    parts = [order(stock={"k": n, "j": n}, lines=[{"name": "secret"}], card="c") for n in (1, 2)]
    steps = ("set extra=1", "drop stock.k lines.*.name card extra @unknown")
    trace = trace_of(f"parse protobuf {typed}", *steps, f"serialize protobuf {typed}")
    left = through(trace, b"".join(it.SerializeToString() for it in parts))
    assert left == order(lines=[{}, {}], stock={"j": 2}).SerializeToString()


def test_a_field_cannot_pass_a_step_under_its_other_name(trace_of, typed):
    trace = trace_of("parse json", "drop customer_name", f"serialize protobuf {typed}")
    assert "must be `customer_name`" in complaint("run", trace, data=b'{"customerName": "a"}')
    both = b'{"customerName": "a", "customer_name": "b"}'
    assert "given twice" in complaint("run", trace_of(f"convert json protobuf {typed}"), data=both)


def test_http_headers_have_one_name_and_all_of_their_values(trace_of):
    def response(*headers):
        return "\r\n".join(["HTTP/1.1 204 None", *headers, "", ""]).encode()

    repeated = response("Set-Cookie: a=1", "Vary: x", "set-cookie: b=2", "VARY: y")
    headers = json.loads(through(trace_of("parse http"), repeated))["headers"]
    assert headers == {"set-cookie": "a=1\nb=2", "vary": "x, y"}
    dropping = trace_of("parse http", "drop headers.set-cookie")
    assert b"cookie" not in through(dropping, repeated)
    assert "not an HTTP" in complaint("run", dropping, data=response("Set-Cookie : a=1"))
    assert "lower case" in complaint("show", trace_of("parse http", "drop headers.Set-Cookie"))
    twice = b'{"headers": {"Cookie": "a", "cookie": "b"}}'
    assert "only in case" in complaint("run", trace_of("serialize http"), data=twice)

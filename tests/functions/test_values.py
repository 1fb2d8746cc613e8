"""The Python handler's own JSON code reads and writes what the json module would."""

import json
import random
import struct

import pytest

from manx_tools.node import result_path

# It is given a value twice, the second time as text, and answers with both in the same way.
COMPARE = """
    import json
    def main(args):
        value = json.loads(args["text"])
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return [repr(args["value"]) == repr(value), text, value]
"""
CHARACTERS = 'ab"\\/\b\f\n\r\t\x00\x1f\x7fé€😀\u2028 ,:{}[]'


def any_value(chance, depth=0):
    def text():
        return "".join(chance.choices(CHARACTERS, k=chance.choice([0, 1, 2, 3, 23, 24, 60])))

    def any_float():
        (number,) = struct.unpack("d", chance.randbytes(8))
        return number if abs(number) < float("inf") else 0.0

    makers = [
        text,
        any_float,
        lambda: chance.choice([None, True, False, 0.0, -0.0, 1e-4, 1e9, 1e15, 1e16, 0.1 + 0.2]),
        lambda: chance.randint(-(10 ** chance.randint(0, 18)), 10 ** chance.randint(0, 18) - 1),
        lambda: round(chance.uniform(-1, 1) * 10 ** chance.randint(-5, 12), chance.randint(0, 9)),
        lambda: [any_value(chance, depth + 1) for _ in range(chance.randint(0, 6))],
        lambda: {text(): any_value(chance, depth + 1) for _ in range(chance.randint(0, 6))},
    ]
    return chance.choice(makers[: 7 if depth < 4 else 5])()


def compare(node, text):
    payload = f'{{"text": {json.dumps(text)}, "value": {text}}}'.encode()
    reply = node.request("POST", result_path("compare"), payload).expect(200)
    is_same, expected, _ = reply.json
    assert is_same, text
    assert reply.body.endswith(f",{expected}]".encode(errors="backslashreplace"))


@pytest.fixture(scope="module", autouse=True)
def deployed(node):
    node.deploy("compare", COMPARE)


def test_random_values_pass_both_ways_unchanged(node):
    chance = random.Random(1)
    for _ in range(100):
        values = [any_value(chance) for _ in range(50)]
        indent, is_ascii = chance.choice([None, 1]), chance.random() < 0.5
        compare(node, json.dumps(values, indent=indent, ensure_ascii=is_ascii))


@pytest.mark.parametrize(
    "text",
    [
        r'["\ud83d", "\ude00\ud83d", "\ud83d\u0041", "\uD83D\uDE00", "\/"]',
        "[9223372036854775807, -9223372036854775808, 9223372036854775808, -0]",
        "[1E2, 1e-2, 1.5e+3, 0.00, 100.000, 0.000001, 123456789012345.6]",
        '{"a": 1, "b": {}, "a": [[], [{}]]}',
    ],
)
def test_unusual_spellings_mean_the_same(node, text):
    compare(node, text)

import json

from support import manx

# One instruction a nanosecond, and nothing else takes any time.
IDEAL = """
[machine]
cores = 1
ghz = 1
issue_width = 1

[network]
remote_us = 0

[scheduler]
dispatch_cycles = 0
memory_queue_cycles = 0
hardware_queue_cycles = 0
software_switch_cycles = 0

[run]
seeds = 1

[every_service]
spread = 0
wait_spread = 0
message_sigma = 0
footprint = { code_kib = 0, data_kib = 0, private_kib = 0, branches = 0 }

[service.only]
instructions = 1e6
"""
SERVICE = "[service.a]\ninstructions = 1000\n"


def write(folder, text, name="scenario.toml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def flags(changes):
    """A double underscore stands for a dot."""
    texts = {key.replace("__", "."): str(value).lower() for key, value in changes.items()}
    texts |= {
        key.replace("__", "."): text for key, text in changes.items() if isinstance(text, str)
    }
    return [word for key, text in texts.items() for word in ("--set", f"{key}={text}")]


def means(value):
    if not isinstance(value, dict):
        return value
    is_estimate = set(value) == {"mean", "ci95"}
    return value["mean"] if is_estimate else {key: means(each) for key, each in value.items()}


def simulate(scenario, *arguments, **changes):
    """Each case, with means in place of estimates."""
    done = manx("model", "run", scenario, "--json", *arguments, *flags(changes))
    return [means(case) for case in json.loads(done.stdout)["cases"]]


def variants(preset, *names, **changes):
    chosen = [word for name in names for word in ("--variant", name)]
    return simulate(preset, *chosen, **{"run__seeds": 1, "run__requests": 600, **changes})

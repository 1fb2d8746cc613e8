"""Builds a workflow, for `manx workflow deploy`. The file names it `main`.

```python
from manx import workflow as wf

def is_member(args): ...
def discount(args): ...

main = wf.sequence("price", wf.if_(is_member, discount), wf.retry(2, "place"))
```

A step is an action's name, a function at the top level of the same file, or a combinator.
Combinators mean what they mean in OpenWhisk Composer, with Python's truth and equality.
"""

from __future__ import annotations

import json
import runpy
import sys
from typing import Any, Callable, NoReturn, TypeVar, Union

__all__ = [
    "Part",
    "Step",
    "do_while",
    "field",
    "finally_",
    "if_",
    "let",
    "literal",
    "map_",
    "merge",
    "non_speculative",
    "parallel",
    "pure",
    "recall",
    "repeat",
    "retain",
    "retry",
    "sequence",
    "store",
    "try_",
    "while_",
]

_VERSION = 2
_MODULE = "action"
_ANYTHING: Any = object()


class Part:
    """A combinator and its steps."""

    def __init__(self, kind: str, steps: dict[str, Step | list[Step]], **fields: Any) -> None:
        self.kind, self.steps, self.fields = kind, steps, fields

    def __call__(self, _args: object) -> NoReturn:
        """Reached only if a workflow's file has been uploaded as an action's own code."""
        raise TypeError("this file builds a workflow; deploy it with `manx workflow deploy`")


Step = Union[str, Part, Callable[[Any], Any]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _annotated(function: _Function, annotation: str) -> _Function:
    vars(function).setdefault("manx_annotations", []).append(annotation)
    return function


def pure(function: _Function) -> _Function:
    """Marks a function whose result depends on its input alone, and that changes nothing."""
    return _annotated(function, "pure-function")


def non_speculative(function: _Function) -> _Function:
    """Marks a function that must not start before its turn."""
    return _annotated(function, "non-speculative")


def _around(kind: str, steps: tuple[Step, ...], **fields: Any) -> Part:
    return Part(kind, {"components": list(steps)}, **fields)


def sequence(*steps: Step) -> Part:
    """Each step's result is the next one's input. One with an `error` skips the rest."""
    return _around("sequence", steps)


def if_(test: Step, then: Step, otherwise: Step | None = None) -> Part:
    """A test holds if its result's `value` does. The step chosen gets the test's input."""
    alternate = sequence() if otherwise is None else otherwise
    return Part("if", {"test": test, "consequent": then, "alternate": alternate})


def while_(test: Step, *steps: Step) -> Part:
    return Part("while", {"test": test, "body": sequence(*steps)})


def do_while(body: Step, test: Step) -> Part:
    return Part("dowhile", {"body": body, "test": test})


def repeat(count: int, *steps: Step) -> Part:
    return _around("repeat", steps, count=count)


def retry(count: int, *steps: Step) -> Part:
    """After an error, runs the steps on the same input up to `count` more times."""
    return _around("retry", steps, count=count)


def try_(body: Step, handler: Step) -> Part:
    """After an error, the handler gets `{"error": ...}`."""
    return Part("try", {"body": body, "handler": handler})


def finally_(body: Step, finalizer: Step) -> Part:
    return Part("finally", {"body": body, "finalizer": finalizer})


def parallel(*steps: Step) -> Part:
    """Runs them at once on the same input, and gives `{"value": [result, ...]}`."""
    return _around("parallel", steps)


def map_(*steps: Step) -> Part:
    """Runs the steps on each item of the input's `value` at once, and gives as `parallel` does."""
    return _around("map", steps)


def let(variables: dict[str, Any], *steps: Step) -> Part:
    """Declares variables, with their first values, for `store` and `recall` in these steps."""
    return _around("let", steps, declarations=variables)


def store(name: str) -> Part:
    """Puts its input in a variable, and passes it on."""
    return Part("manx.store", {}, name=name)


def recall(name: str) -> Part:
    """Adds a variable to its input, under its name."""
    return Part("manx.recall", {}, name=name)


def retain(*steps: Step) -> Part:
    """Gives `{"params": input, "result": result}`."""
    return _around("retain", steps)


def merge(*steps: Step) -> Part:
    """Gives the input with the result's members added."""
    return _around("merge", steps)


def literal(value: Any) -> Part:
    return Part("literal", {}, value=value)


def field(*path: str, equals: Any = _ANYTHING) -> Part:
    """A test that runs no action: whether this member of the input holds, or equals a value."""
    return Part("manx.field", {}, path=path, **({} if equals is _ANYTHING else {"equals": equals}))


class _Describer:
    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        self.name, self.namespace = name, namespace
        self.functions: dict[str, list[str]] = {}

    def tree(self, step: Step | list[Step], place: str) -> dict[str, Any]:
        if isinstance(step, str):
            return {"type": "action", "name": step}
        if not isinstance(step, Part):
            return self.tree(f"{self.name}.{self.function(step, place)}", place)
        tree = {"type": step.kind, **step.fields}
        for key, inner in step.steps.items():
            if key == "components" and isinstance(inner, list):
                tree[key] = [self.tree(it, f"{place}[{index}]") for index, it in enumerate(inner)]
            else:
                tree[key] = self.tree(inner, f"{place}.{key}")
        return tree

    def function(self, step: object, place: str) -> str:
        name: str = getattr(step, "__qualname__", "")
        if not (callable(step) and callable(self.namespace.get(name))):
            sys.exit(
                f"the step at {place} is {step!r:.60}; a step is an action's name, a combinator, "
                "or a function that is defined at the top level of the file"
            )
        self.functions[name] = getattr(step, "manx_annotations", [])
        return name


def _describe(path: str, name: str, output: str) -> None:
    """For `manx workflow deploy`: writes the file's definition, and its functions' annotations."""
    namespace = runpy.run_path(path, run_name=_MODULE)
    if not isinstance(namespace.get("main"), Part):
        sys.exit("it has no workflow named `main`, such as main = workflow.sequence(...)")
    describer = _Describer(name, namespace)
    try:
        definition = {"version": _VERSION, "body": describer.tree(namespace["main"], "root")}
        whole = {"definition": definition, "functions": describer.functions}
        text = json.dumps(whole, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        sys.exit("it is nested too deeply")
    except (TypeError, ValueError) as error:
        sys.exit(f"a value in it is not JSON: {error}")
    with open(output, "w") as file:
        file.write(text)

"""Fits the forest of `manx tiles train`, which embeds this file.

It reads samples on standard input, and writes the trees in the form that
runtime/policy/src/tiles/forest.rs reads.
"""

import json
import sys
from typing import Any

TREES = 50
# With this many trees, it keeps the forest within one request to the agent.
DEPTH = 8


def nodes(tree: Any) -> list[list[float]]:
    def node(at: int) -> list[float]:
        low, high = int(tree.children_left[at]), int(tree.children_right[at])
        if low < 0:
            return [round(float(value[0]), 3) for value in tree.value[at]]
        return [int(tree.feature[at]), round(float(tree.threshold[at]), 3), low, high]

    return [node(at) for at in range(tree.node_count)]


def main() -> None:
    try:
        from sklearn.ensemble import RandomForestRegressor  # type: ignore[import-untyped]
    except ImportError:
        sys.exit("it has no scikit-learn; install python3-sklearn, or name another with --python")
    samples = json.load(sys.stdin)
    targets = [sample["targets"] for sample in samples]
    forest = RandomForestRegressor(TREES, max_depth=DEPTH, oob_score=True, random_state=0)
    forest.fit([sample["features"] for sample in samples], targets)
    # A target is a logarithm, so a step is 1, and an error under 1.5 rounds to that.
    errors = abs(forest.oob_prediction_ - targets).max(axis=1)
    trees = [nodes(estimator.tree_) for estimator in forest.estimators_]
    fitted = {"forest": {"trees": trees}, "within_one_step": float((errors < 1.5).mean())}
    json.dump(fitted, sys.stdout)


if __name__ == "__main__":
    main()

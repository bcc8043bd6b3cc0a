"""The table that ends a command."""

from typing import Any

import numpy as np

MOST_VALUES = 9


def print_rows(rows: list[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in rows)
    print()
    for name, text in rows:
        print(f"{name:<{width}}  {text}")


def score_text(scores: dict[str, Any]) -> str:
    if "episodes" in scores:
        accuracy = f"{scores['accuracy']:.2%} ± {100 * scores['accuracy_ci95']:.2f} (95%)"
        return f"{accuracy}  loss {scores['loss']:.4f}  {scores['episodes']:,} episodes"
    balanced = scores.get("balanced_accuracy")
    accuracy = f"{scores['accuracy']:.2%}" + (
        "" if balanced is None else f"  balanced {balanced:.2%}"
    )
    return f"{accuracy}  loss {scores['loss']:.4f}  {scores['count']:,} samples"


def missed_rows(scores: dict[str, Any]) -> list[tuple[str, str]]:
    names = [*map(repr, scores.get("never_predicted", []))]
    more = f" and {len(names) - MOST_VALUES:,} more" * (len(names) > MOST_VALUES)
    return [("never predicted", ", ".join(names[:MOST_VALUES]) + more)] if names else []


def result_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    scores = {
        "test accuracy": result.get("test"),
        "  pretrained": result.get("pretrained", {}).get("test"),
        "validation accuracy": result.get("val"),
    }
    rows = [(name, score_text(figures)) for name, figures in scores.items() if figures]
    rows += missed_rows(result.get("test") or result.get("val") or {})
    rows.append(("chosen epoch", f"{result['best_epoch']} (of 0 to {result['epochs'] - 1})"))
    rows += [
        (f"{layer} weights", _values_text(weights))
        for layer, weights in result["rank_weights"].items()
    ]
    rows += [
        (f"{layer} {name}", _values_text(values))
        for layer, parameters in result["pool_parameters"].items()
        for name, values in parameters.items()
    ]
    return rows


def _values_text(values: Any) -> str:
    table = np.atleast_2d(values)
    means = table.reshape(-1, table.shape[-1]).mean(0)
    text = " ".join(f"{value:.3f}" for value in means[:MOST_VALUES])
    text += f" ... ({len(means)} in all)" if len(means) > MOST_VALUES else ""
    return text + ("  (mean over channels)" if len(table) > 1 else "")

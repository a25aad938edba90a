"""Compare a model's figures with those in reference.json, and format them as a table."""

from benchmarks.results import Row
from benchmarks.suite.scores import Score

SQNR_TOLERANCE_DB = 1
SIZE_TOLERANCE = 0.01  # A fraction of the reference size.
HEADING = (
    "| Model | Score (float) | SQNR (dB) | Predicted | MB (float) | Layers | Failure |\n"
    + "|---" * 7
    + "|"
)


def obstacle(row: Row, reference: Row | None) -> str | None:
    """The reason why `row` cannot be compared with `reference`, or None if it can."""
    if reference is None:
        return "The reference file lacks it. --update adds it."
    if row["data"] != reference["data"]:
        return (
            f"Its reference figures are from other data ({reference['data']}, not {row['data']}). "
            "Make your own with --reference FILE --update, before the change that you will test."
        )
    return None


def differences(row: Row, reference: Row, scores: tuple[Score, ...]) -> list[str]:
    """Each figure that moved by more than its tolerance, for better or for worse."""
    tolerances = {
        "failure": None,
        "layers": None,
        "sqnr_db": SQNR_TOLERANCE_DB,
        "size_mb": SIZE_TOLERANCE * reference.get("size_mb", 0),
        **{f"{side}{score.name}": score.tolerance for score in scores for side in ("", "float_")},
    }
    moved = []
    for key, tolerance in tolerances.items():
        now, before = row.get(key), reference.get(key)
        exact = None in (now, before, tolerance)
        if not (now == before if exact else abs(now - before) <= tolerance):
            moved.append(f"{key} was {shown(before)}, and is {shown(now)}.")
    return moved


def shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} {precision}" for precision, count in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value or "none")


def table_line(name: str, row: Row, scores: tuple[Score, ...]) -> str:
    def cell(key: str) -> str:
        beside = f" ({shown(row[f'float_{key}'])})" if f"float_{key}" in row else ""
        return shown(row[key]) + beside if key in row else ""

    task = ", ".join(f"{score.name} {cell(score.name)}" for score in scores if score.name in row)
    failure = f"{row['failure']}: {row['cause']}".replace("|", "/") if row["failure"] else ""
    cells = name, task, *map(cell, ("sqnr_db", "predicted_db", "size_mb", "layers")), failure
    return f"| {' | '.join(cells)} |"

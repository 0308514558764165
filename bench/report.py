"""Write the speed tables of README.md and docs/benchmarks.md from the saved results.

Each table replaces the text between the comments "begin generated: NAME" and "end generated". NAME is
"machines", "headline", "real_summary", or a list of case groups, the first component of a case's name.

Usage: python bench/report.py
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT / "bench" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
GENERATED_BLOCK = re.compile(r"(<!-- begin generated: (.+?) -->\n).*?(<!-- end generated -->)", re.DOTALL)
NO_RESULTS = "No results are saved for these cases."
HEADLINE_CASES = [
    "real/flights",
    "real/diamonds",
    "real/ames",
    "real/grants",
    "real/pd_speech",
    "wide/synthetic",
    "targets/leave_one_out",
]
HEADLINE_TASKS = ["All labeled", "Half unlabeled", "Radii"]


def load_machines():
    """Return the contents of every results file, in increasing order of the number of cores."""
    machines = [json.loads(path.read_text("utf-8")) for path in sorted(RESULTS_DIRECTORY.glob("*.json"))]
    return sorted(machines, key=lambda machine: machine["hardware"]["cores"])


def format_number(value):
    """Return `value` with two significant digits and no exponent."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def format_quantity(value, unit):
    if unit == "s" and value < 0.1:
        return f"{format_number(1000 * value)} ms"
    return f"{format_number(value)} {unit}"


def compute_ratio(comparison):
    return comparison["reference_value"] / comparison["value"]


def format_ratio(comparison):
    return f"{format_number(compute_ratio(comparison))}×"


def format_target(comparison):
    target = comparison["target"]
    if target is None:
        return ""
    return f"{format_number(target)}×, {'met' if compute_ratio(comparison) >= target else 'missed'}"


def format_shape(comparison):
    return " × ".join(f"{size:,}" for size in comparison["shape"])


def format_table(header, rows, is_aligned=False):
    """Return a Markdown table without its empty columns, padded for a terminal if `is_aligned`."""
    columns = [column for column in zip(header, ["---"] * len(header), *rows, strict=True) if any(column[2:])]
    if is_aligned:
        columns = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def format_comparisons(comparisons, is_aligned=False):
    """Return a table with one row for each comparison."""
    header = ["Data", "Rows × columns", "Task", "fastadv", "Compared with", "Reference", "Ratio", "Target"]
    rows = [
        [
            comparison["data"],
            format_shape(comparison),
            comparison["task"],
            format_quantity(comparison["value"], comparison["unit"]),
            comparison["reference"],
            format_quantity(comparison["reference_value"], comparison["unit"]),
            format_ratio(comparison),
            format_target(comparison),
        ]
        for comparison in comparisons
    ]
    return format_table(header, rows, is_aligned)


def format_ratio_matrix(cases, tasks):
    """Return a table with one row for each of `cases`, and the ratio for each of `tasks` as its columns."""
    rows = []
    for case in cases:
        first = case["comparisons"][0]
        ratios = {comparison["task"]: format_ratio(comparison) for comparison in case["comparisons"]}
        peer_time = format_quantity(first["reference_value"], first["unit"])
        rows.append(
            [first["data"], format_shape(first), peer_time, *(ratios.get(task, "") for task in tasks)]
        )
    return format_table(["Data", "Rows × columns", "Time of `RidgeCV`", *tasks], rows)


def format_hardware(machine):
    hardware = machine["hardware"]
    return f"{hardware['cores']} cores of {hardware['processor']}" + (
        f", with {hardware['gpu']}" if hardware["gpu"] else ""
    )


def format_machines(machines):
    """Return a list of each machine's hardware and software."""
    items = []
    for machine in machines:
        memory_gb = machine["hardware"]["memory_gb"]
        software = "; or ".join(sorted({case["software"] for case in machine["cases"].values()}))
        items.append(f"- **{format_hardware(machine)}**, and {memory_gb} GB of memory: {software}.")
    return "\n".join(items)


def select_cases(machine, groups):
    """Return the cases of `machine` whose names start with one of `groups`, in the order of `groups`."""
    return [
        case for group in groups for name, case in machine["cases"].items() if name.split("/")[0] == group
    ]


def format_block(name, machine):
    """Return the table `name` for one machine, or an empty string if it has no such results."""
    if name == "headline":
        cases = [machine["cases"][case] for case in HEADLINE_CASES if case in machine["cases"]]
        return format_ratio_matrix(cases, HEADLINE_TASKS)
    cases = select_cases(machine, name.removesuffix("_summary").split())
    comparisons = [comparison for case in cases for comparison in case["comparisons"]]
    if name != "real_summary":
        return format_comparisons(comparisons)
    matrix = format_ratio_matrix(cases, list(dict.fromkeys(comparison["task"] for comparison in comparisons)))
    with_targets = format_comparisons([comparison for comparison in comparisons if comparison["target"]])
    return f"{matrix}\n\n{with_targets}".strip()


def render_page(text, machines):
    """Return `text` with every generated block filled from `machines`."""

    def render_block(match):
        begin, name, end = match.groups()
        if name == "machines":
            body = format_machines(machines)
        else:
            tables = [(machine, format_block(name, machine)) for machine in machines]
            sections = [f"On {format_hardware(machine)}:\n\n{table}" for machine, table in tables if table]
            body = "\n\n".join(sections[:1] if name == "headline" else sections)
        return f"{begin}\n{body or NO_RESULTS}\n\n{end}"

    return GENERATED_BLOCK.sub(render_block, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render_page(page.read_text("utf-8"), load_machines()), "utf-8")

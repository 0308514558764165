"""The measurements that need a process of their own. They print their result as one line of JSON.

Usage: python bench/child.py {time_tables,repeat_fit} {full,quick} TABLE...
"""

import json
import sys
import time

from measurement import SETTINGS, choose_size, measure_time
from workloads import compute_radius, hide_half_of_labels, load_real_table

import fastadv

# At 200 samples a second, a fraction of 3% then rests on about 50 samples.
PROFILED_SECONDS = 8


def time_tables(*names):
    """Return the path of the imported fastadv, and each table's times with all and with half the labels."""
    seconds = {}
    for name in names:
        X, y = load_real_table(name)
        model = fastadv.TwoStageRegressorCV(compute_radius(X, y))
        seconds[name] = [measure_time(model.fit, X, labels).seconds for labels in (y, hide_half_of_labels(y))]
    return {"path": fastadv.__file__, "seconds": seconds}


def repeat_fit(name):
    """Fit the table `name` on one thread for a profiler, and return its shape, the time and the fit count."""
    X, y = load_real_table(name)
    model = fastadv.TwoStageRegressorCV(compute_radius(X, y), n_threads=1)
    start = time.perf_counter()
    fit_count = 0
    while time.perf_counter() - start < choose_size(PROFILED_SECONDS, 0.5):
        model.fit(X, y)
        fit_count += 1
    return {"shape": X.shape, "seconds": time.perf_counter() - start, "fit_count": fit_count}


if __name__ == "__main__":
    command, size, *table_names = sys.argv[1:]
    SETTINGS.is_quick = size == "quick"
    print(json.dumps({"time_tables": time_tables, "repeat_fit": repeat_fit}[command](*table_names)))

"""The benchmark cases. Importing this package registers them."""

from importlib import import_module

# In the order in which they run.
for module in ("one_target", "targets", "cliffs", "refits", "solvers", "large_data", "hardware"):
    import_module(f"cases.{module}")

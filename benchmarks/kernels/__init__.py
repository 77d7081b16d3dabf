"""The suites of `tar-ext bench`, which time tar_ext against other implementations.

A suite is a module with `WORKLOADS`, a tuple of names, and `create_cases(workload_name, device,
include_compiled)`. The command loads this package by its path, so imports within it are relative.
"""

"""One module per benchmark suite. NAME.py defines `run_NAME_suite(runner)`, which records rows."""

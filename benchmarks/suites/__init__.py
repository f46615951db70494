"""One module a suite. `run.py` finds them here, and expects of each:

- a docstring, whose first line heads its table;
- `ROWS`, a list of `harness.suite.Row`;
- `REPEATS`, the number of samples to take by default;
- `measure(plan)`, which gives `{row name: {contender: [samples]}}` for the rows of a `harness.suite.Plan`.

Every module is imported on every run, so import optional packages inside functions.
"""

"""Turning one call of a Python function into a graph.

- Recording: `tracer` sees torch's functions, and `dispatch_recorder` the operations below them.
- Python values: `observer` runs the code under the interpreter's hooks, `snapshot` saves what it
  can reach, and `python_guards` checks that later. `object_state` describes a simulator's objects.
- Masks: `masked_indexing` and `masked_operations` compute `x[mask]` for all rows.
- Control flow: `if_conversion` masks the body of an `if`. `loop_exits` finds the test that ends a
  loop, and `loop_unrolling` masks the loop's rounds.
- What a reset chooses: `references`, `stand_ins` and `step_caches` let one graph of a step serve
  every choice.
- Resetting some environments: `row_index` traces the reset of one, `row_analysis` checks that the
  resets are independent, and `vectorize` makes them all at once.
"""

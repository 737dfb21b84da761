"""The code that turns a collected batch into gradient updates for one group.

`learner` has the loop. It stores the batch with `batch_processor`, samples `minibatches`, applies
an `update` for each, and keeps their values in an `update_log`. `optimizers` steps torch's.

The other files only make this faster. `compiled_step` and `compiled_hooks` trace what an update
does after its backward pass, and `compiled_updates` repeats all of an update's graphs in one call.
"""

"""Train on the episodes that clients play outside the run, for `task=external/own`.

A server in a process of its own answers the clients, and appends what they report to a journal. The
trainer only reads that journal, so what it learns does not depend on any timing.

- `server_process` starts, restarts and stops the server.
- `feed` reads the journal into the queues of the playback environments, and leaves out stale steps.
- `carried_state` lists what a policy needs to begin in the middle of an episode.
- `origin` records which run a journal belongs to.
- `collector` makes batches by stepping those environments, and `evaluator` scores the episodes.
- `checks` refuses algorithms and options that cannot work on such data.
"""

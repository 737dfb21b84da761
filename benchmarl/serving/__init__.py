"""Serve a policy over HTTP, and journal the clients' episodes for training.

`server` runs `app`, which authenticates a request and parses it into one of `messages`. `service`
keeps the open episodes and answers for them: `encoding` checks the values against the spaces, and
`acting` runs the policy on the steps of many clients at once. `training` adds the journal, and is
the process that a run of `task=external/own` starts.
"""

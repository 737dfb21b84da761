"""A task whose environment lives outside the run, and is played by clients of a server."""

NO_SIMULATOR = (
    "The task external/own has no simulator, so only its clients can play it. To try a policy, "
    "serve it with `benchmarl serve RUN`."
)

# The index of one of the experiment's settings. With null, a sweep runs each of them, and a single
# run takes the first.
setting: null

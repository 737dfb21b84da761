"""Level-Based Foraging and the Multi-Robot Warehouse, as functional environments.

They play the games of the packages lbforaging and rware, against which the tests compare them step
by step. Their tasks, which can run either, are in `gymnasium/suites.py`.
"""

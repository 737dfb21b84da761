"""The CPU's back end: a graph becomes a program for a small vector machine.

A lane is one environment or one sample. The machine takes a block of lanes through a whole
stage, so values stay in the processor's cache and nothing is dispatched for each tensor.
"""

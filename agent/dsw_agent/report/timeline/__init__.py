"""Gives each moment of a GPU one label, and sums the labels over the steps.

A label is a path such as `compute/matmul/fp32`, `copy/pageable` or `idle/input`. Compute takes
precedence over communication, and that over copies. The rest is idle, and has a cause.
"""

"""Decides what to keep, what to replay, and in which order.

`segments` cuts the forward pass, `recipes` and `chains` list the ways to compute each value, `partition` nests the
segments optimally, and `refine` improves on that tensor by tensor. `schedule` simulates memory for all of them.
"""

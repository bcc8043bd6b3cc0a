"""The block of words that a worker is started with."""

from typing import NamedTuple

from rankpool.ops.numba.plan import Plan


class Call(NamedTuple):
    """The words that differ from call to call."""

    x: int
    order: int  # x itself, unless the plan has an order
    table: int  # (entries, sets)
    out: int  # its gradient, in the backward pass
    grad_x: int
    not_finite: int
    totals: int
    scratch: int
    workers: int


class Links(NamedTuple):
    """The addresses of the plan's routines and arrays."""

    by_count: int  # each count of real cells, its routine, and the start of its table row
    copy_in: int
    copy_out: int
    flush: int
    ahead: int
    passes: int
    pass_count: int


class Job(NamedTuple):
    call: Call
    plan: Plan
    links: Links

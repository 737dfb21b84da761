"""A loop that ends on a tensor is unrolled where that gives the eager results, and else guarded."""

import contextlib
import itertools

import pytest
import torch

from benchmarl.compilation.ir.graph import TraceAgain
from benchmarl.compilation.runtime.program import GraphInterpreter, Program
from benchmarl.compilation.trace.tracer import trace

# The functions below halve a tensor until it is small, which takes 0 to 5 rounds on these.
STARTS = [torch.tensor([0.5, 0.7 * 2**rounds]) for rounds in range(6)]


def write_in_place(x):
    tries = 0
    while True:
        large = x > 1
        if large.any():
            x[large] /= 2
        else:
            break
        tries += 1
    return x


def write_to_all(x):
    while (x > 1).any():
        x /= 2
        x[0] += 0.01
    return x


def assign_variables(x):
    y, total = x + 0, torch.zeros(2)
    while not (y <= 1).all():
        y = y / 2
        total = total + y
    return y + total


def assign_in_the_test(x):
    while (large := x > 1).any():
        x[large] /= 2
    return x + large


def return_from_the_loop(x):
    for divisor in itertools.count():
        y = x / 2**divisor
        if (y <= 1).all():
            return y


def try_a_few_times(x):
    for _ in range(7):
        if not (x > 1).any():
            break
        x /= 2
    return x


def count_up_to_a_limit(x):
    tries = 0
    while (x > 1).any() and tries < 8:
        x /= 2
        tries += 1
    return x


def loop_for_each_element(x):
    for i in range(2):
        tries = 1
        while x[i] > 1:
            x[i] -= x[i] / 2 + 0.001 * tries
            tries += 1
    return x


def check_in_the_loop(x):
    while (x > 1).any():
        if x.max() <= 1:
            raise ValueError
        x /= 2
    return x


def use_the_count(x):
    tries = 0
    while (x > 1).any():
        x /= 2
        tries += 1
    return x + tries


def keep_the_count_for_the_next_loop(x):
    tries = 1
    for scale in (1, 0.25):
        while (x > scale).any():
            x /= 2 + 0.001 * tries
            tries += 1
    return x


def use_the_loop_variable(x):
    for attempt in range(50):  # noqa: B007
        if (x <= 1).all():
            break
        x /= 2
    return x + attempt


def append_to_a_list(x):
    history = []
    while (x > 1).any():
        x /= 2
        history += [0]
    return x + len(history)


class Counter:
    count = 0


def set_an_attribute(x):
    counter = Counter()
    while (x > 1).any():
        x /= 2
        counter.count += 1
    return x + counter.count


def make_counter():
    count = 0

    def increment():
        nonlocal count
        return (count := count + 1)

    return increment


def count_in_a_closure(x):
    increment = make_counter()
    while (x > 1).any():
        x /= 2
        increment()
    return x + increment()


def advance_an_iterator(x):
    numbers = iter(range(100))
    while (x > 1).any():
        x /= 2 + 0 * next(numbers)
    return x + next(numbers)


def keep_an_alias(x):
    y = x
    while (y > 1).any():
        y = y / 2
    y += 1
    return x + y


def keep_an_alias_of_an_argument(x):
    def halve(argument):
        y = argument
        while (y > 1).any():
            argument *= 1
            y = y / 2
        y += 1

    halve(x)
    return x


def call_a_bound_method(x):
    def halve(y, note):
        while (y > 1).any():
            y /= 2
            note(0)

    halve(x, (history := []).append)
    return x + len(history)


def transpose_in_place(x):
    table = torch.arange(4.0).view(2, 2)
    while (x > 1).any():
        x /= 2
        table.t_()
    return x + table[0]


def fail_in_a_later_round(x):
    divisors, i = [2] * 6, 0
    while (x > 1).any():
        x /= divisors[i]
        i += 1
    return x


def do_something_on_exit(x):
    while True:
        if (x <= 1).all():
            x += 1
            break
        x /= 2
    return x


def continue_if_either_holds(x):
    while x[0] > 1 or x[1] > 1:
        x /= 2
    return x


def try_twice_for_each_scale(x):
    for scale in (1, 0.25):
        for _ in range(2):
            if (x <= scale).all():
                break
            x /= 2
    return x


def search_without_success(x):
    for i in range(2):
        if x[i] > 10:
            break
        x += 0.01
    return x


def compile_function(function, decisions):
    def traced(tracer, inputs):
        tracer.python_state = lambda: None
        return [function(*inputs)]

    for _ in range(3):
        with contextlib.suppress(TraceAgain):
            return trace(traced, [STARTS[2]], decisions)
    raise AssertionError("it is traced again and again")


def list_outcomes(function):
    """Check each compiled result, and return for each start whether the guards have held."""
    graph, outcomes = compile_function(function, {}), []
    for x in STARTS:
        program = Program(GraphInterpreter(graph), [x])
        outcomes.append(program.run())
        if outcomes[-1]:
            torch.testing.assert_close(program.results[0], function(x.clone()), rtol=0, atol=0)
    return outcomes


@pytest.mark.parametrize(
    "function",
    [
        write_in_place,
        write_to_all,
        assign_variables,
        assign_in_the_test,
        return_from_the_loop,
        try_a_few_times,
        count_up_to_a_limit,
        loop_for_each_element,
        check_in_the_loop,
    ],
)
def test_one_graph_serves_any_number_of_rounds(function):
    assert all(list_outcomes(function))


@pytest.mark.parametrize(
    "function",
    [
        use_the_count,
        keep_the_count_for_the_next_loop,
        use_the_loop_variable,
        append_to_a_list,
        set_an_attribute,
        count_in_a_closure,
        advance_an_iterator,
        keep_an_alias,
        keep_an_alias_of_an_argument,
        call_a_bound_method,
        transpose_in_place,
        fail_in_a_later_round,
        do_something_on_exit,
        continue_if_either_holds,
        try_twice_for_each_scale,
        search_without_success,
    ],
)
def test_a_loop_whose_further_rounds_would_show_keeps_its_guards(function):
    outcomes = list_outcomes(function)
    assert outcomes[2]
    assert not all(outcomes)


def test_a_guard_fails_if_the_loop_needs_more_rounds_than_were_unrolled():
    graph = compile_function(write_in_place, {})
    assert not Program(GraphInterpreter(graph), [torch.tensor([0.5, 2.0**40])]).run()


def test_the_saved_decisions_give_the_same_graph_from_other_data():
    def traced(tracer, inputs):
        tracer.python_state = lambda: None
        return [write_in_place(*inputs)]

    decisions, large = {}, torch.tensor([0.5, 2.0**9])
    first, again = (trace(traced, [x], decisions) for x in (large, STARTS[0]))
    assert first.digest == again.digest != trace(traced, [STARTS[0]], {}).digest

"""One graph serves every goal that a reset may choose, unless the step can tell the goals apart."""

import enum
import functools

import pytest
import torch

from support.compiling import make_compiler
from support.stepping import Toy, observe, observe_split

SEEN = []


class Color(enum.Enum):
    GRAY, GREEN = range(2)


class State:
    def __init__(self, pos):
        self.pos = pos


class Body:
    bonus = 0.0

    def __init__(self, number):
        self.name, self.color, self.radius = f"body {number}", Color.GRAY, 0.5
        self.state = State(torch.full((4,), float(number)))
        self.tint = torch.full((4,), 10.0 * number)
        if number == 2:
            self.bonus = 1.0

    @property
    def edge(self):
        return self.state.pos + self.radius

    @functools.cached_property
    def first_edge(self):
        return self.edge


def measure(a, b):
    return a.edge - b.edge


class Chase(Toy):
    """Each reset chooses the next goal. The trace sees the first, and the special one is last."""

    episode_length = 35

    def __init__(self):
        super().__init__()
        self.bodies = [Body(number) for number in range(3)]
        self.goal, self.tint = self.bodies[0], self.bodies[0].tint

    def reset(self):
        self.goal = self.bodies[int(self.clock) // self.episode_length % 3]
        self.goal.color, self.tint = Color.GREEN, self.goal.tint

    def advance(self):
        for body in self.bodies:
            body.state.pos += 0.25
        return self.look() + self.tint

    def look(self):
        goal = self.goal
        others = [body for body in self.bodies if body is not self.bodies[0]]
        return measure(goal, others[0]) + goal.tint * (goal is not None and isinstance(goal, Body))

    def reset_after_stop(self, inputs):
        return inputs  # So verification sees only one goal, and cannot be what catches a mistake.


def make_case(look):
    return type(look.__name__.strip("<>"), (Chase,), {"look": look})


def swallow_the_refusal(self):
    try:
        return self.clock.expand(4) * (self.goal == self.bodies[2])
    except Exception:
        return self.clock.expand(4) * 0


def write_through_the_goal(self):
    self.goal.state.pos += 1
    return sum(i * body.state.pos for i, body in enumerate(self.bodies))


def write_into_the_goal(self):
    self.goal.state.pos[0] = 0
    return sum(i * body.state.pos for i, body in enumerate(self.bodies))


def write_after_reading(self):
    position = self.goal.state.pos
    self.bodies[2].state.pos *= 0.5
    return position + 0


def write_into_a_shared_tensor(self):
    self.bodies[2].tint += 1
    return self.goal.state.pos + 0


def keep_the_goal(self):
    self.last = self.goal
    return self.last.state.pos + 0


def keep_the_goals_tensor(self):
    before, self.kept = getattr(self, "kept", self.tint) + 0, self.goal.tint
    return before


def keep_the_goal_in_a_global(self):
    SEEN[:] = [self.goal]
    return self.goal.state.pos + 0


TELLS_APART = {
    "is": lambda self: self.tint * (self.goal is self.bodies[2]),
    "is not": lambda self: sum(x.edge for x in self.bodies[1:] if x is not self.goal),
    "==": lambda self: self.tint * (self.bodies[2] == self.goal),
    "in": lambda self: self.tint * (self.goal in self.bodies[2:]),
    "hash": lambda self: self.tint * {self.bodies[2]: 1}.get(self.goal, 0),
    "id": lambda self: self.tint * (id(self.goal) == id(self.bodies[2])),
    "a part's identity": lambda self: self.tint * (self.goal.state is self.bodies[2].state),
    "a tensor's identity": lambda self: self.goal.edge * (self.tint is self.bodies[2].tint),
    "a cached property": lambda self: self.goal.first_edge + 0,
    "a name": lambda self: self.tint * self.goal.name.endswith("2"),
    "a class default": lambda self: self.tint * self.goal.bonus,
    "vars": lambda self: self.tint * ("bonus" in vars(self.goal)),
    "a color": lambda self: self.goal.edge * (self.bodies[2].color is Color.GREEN),
    **{
        function.__name__: function
        for function in (
            swallow_the_refusal,
            write_through_the_goal,
            write_into_the_goal,
            write_after_reading,
            write_into_a_shared_tensor,
            keep_the_goal,
            keep_the_goals_tensor,
            keep_the_goal_in_a_global,
        )
    },
}


def check_equals_eager(cls, steps=140):
    compiler = make_compiler()
    compiled, eager = (observe(cls(), x, steps) for x in (compiler, make_compiler(enabled=False)))
    torch.testing.assert_close(compiled, eager)
    return compiler


def test_one_trace_serves_all_goals():
    compiler = check_equals_eager(Chase)
    assert compiler.report() == "Part: compiled (1 graph(s), 140 calls)."
    assert len(compiler.extra_state["forms"]) == 1


class Shuffles(Toy):
    def __init__(self):
        super().__init__()
        self.bodies = [Body(number) for number in range(3)]

    def reset(self):
        self.order = [self.bodies[i] for i in torch.randperm(3).tolist()]
        self.episode = int(self.clock)

    def advance(self):
        return self.bodies[1].edge * self.clock


@pytest.mark.parametrize(
    ("advance", "exact"),
    [
        (Shuffles.advance, None),
        (lambda self: self.order[0].edge, ["value order"]),
        (lambda self: getattr(self, "order".lower())[0].edge, ["value episode", "value order"]),
    ],
)
def test_what_a_reset_sets_counts_only_if_a_step_may_read_it(advance, exact):
    cls, compiler, results = type("Case", (Shuffles,), {"advance": advance}), make_compiler(), []
    for each in (compiler, make_compiler(enabled=False)):
        torch.manual_seed(0)
        results.append(observe(cls(), each, 30))
    torch.testing.assert_close(*results)
    assert compiler.extra_state.get("exact") == exact
    assert exact or len(compiler.extra_state["forms"]) == 1


def test_a_restore_with_another_goal_needs_no_other_graph():
    split, compiler = observe_split(Chase, make_compiler, 140, split_at=80)
    assert torch.equal(split, observe(Chase(), make_compiler(), 140))
    assert compiler.report() == "Part: compiled (1 graph(s), 140 calls)."


@pytest.mark.parametrize("case", TELLS_APART)
def test_a_step_that_can_tell_the_goals_apart_is_traced_for_each(case):
    compiler = check_equals_eager(make_case(TELLS_APART[case]))
    assert compiler.extra_state["exact"]
    assert compiler.calls > 130
    assert all(type(goal) is Body for goal in SEEN)

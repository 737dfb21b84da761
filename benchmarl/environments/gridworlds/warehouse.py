"""The Multi-Robot Warehouse (Christianos et al. 2020): robots deliver the requested shelves.

Departures from rware 2.0.0: the step limit is a truncation, and a tie between two queues of robots
goes to the lower index (`traffic.py`).
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from benchmarl.configuration.fields import Config, option
from benchmarl.environments.functional import (
    FunctionalEnv,
    Group,
    Observation,
    State,
    Transition,
    choose_among,
    sample_distinct,
)
from benchmarl.environments.gridworlds.drawing import draw_warehouse
from benchmarl.environments.gridworlds.floor_plan import FloorPlan
from benchmarl.environments.gridworlds.traffic import find_movers
from benchmarl.errors import ConfigError

GROUP = "agent"
NOOP, FORWARD, TURN_LEFT, TURN_RIGHT, TOGGLE_LOAD = range(5)
UP, DOWN, LEFT, RIGHT = range(4)
# What stands on a rack, or what a robot carries. A highway is marked only in `_look_around`.
HIGHWAY, EMPTY, SHELF, REQUESTED = -1, 0, 1, 2
# With more bits, the package's actions have too many combinations to be one discrete action.
MAX_MESSAGE_BITS = 6


@dataclasses.dataclass
class Warehouse(Config, FunctionalEnv):
    """The game. `conf/task/rware` explains its options.

    Its state has each robot's `[row, column]` in "robots", and its "directions" and "loads".
    "racks" says what stands on each of the floor plan's racks. Shelves differ only in whether they
    are requested, so they need no identity.
    """

    n_agents: int = option(4, "Number of robots.", at_least=1)
    request_queue_size: int = option(4, "Number of requested shelves.", at_least=0)
    shelf_rows: int = option(1, "Rows of shelf blocks.", at_least=1)
    shelf_columns: int = option(3, "Columns of shelf blocks.", at_least=1)
    column_height: int = option(8, "Length of a shelf block.", at_least=1)
    layout: str | None = option(None, "A floor plan as text, in place of the last three.")
    sensor_range: int = option(1, "Cells seen in each direction.", at_least=0)
    msg_bits: int = option(0, "Bits of a message.", at_least=0, at_most=MAX_MESSAGE_BITS)
    reward_type: str = option(
        "individual", "Who is rewarded.", choices=("individual", "global", "two_stage")
    )
    normalised_coordinates: bool = option(False, "Whether positions are observed in [0, 1].")
    max_inactivity_steps: int | None = option(None, "Steps without a delivery.", at_least=0)
    max_steps: int = option(500, "Steps until truncation.", at_least=1)

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if not self.layout and self.shelf_columns % 2 == 0:
            raise ConfigError(f"{where}.shelf_columns is {self.shelf_columns}, but must be odd.")
        plan = self.get_floor_plan()
        if self.n_agents > plan.n_rows * plan.n_columns:
            raise ConfigError(f"{where}.n_agents is {self.n_agents}, but there are fewer cells.")
        if self.request_queue_size >= len(plan.racks):
            raise ConfigError(
                f"{where}.request_queue_size is {self.request_queue_size}, but must be below the "
                f"number of shelves, {len(plan.racks)}."
            )

    def get_floor_plan(self) -> FloorPlan:
        """Return where the racks and the goals are."""
        if self.layout:
            return FloorPlan.from_text(self.layout, "task.layout")
        return FloorPlan.from_blocks(self.shelf_rows, self.shelf_columns, self.column_height)

    def get_groups(self) -> dict[str, Group]:
        # An action's last binary digits are the message.
        return {GROUP: Group(self.n_agents, Discrete(5 * 2**self.msg_bits))}

    def reset(self, n_envs: int) -> State:
        plan, agents = self.get_floor_plan(), (n_envs, self.n_agents)
        cells = sample_distinct(n_envs, plan.n_rows * plan.n_columns, self.n_agents)
        requests = sample_distinct(n_envs, len(plan.racks), self.request_queue_size)
        is_requested = (requests.unsqueeze(2) == torch.arange(len(plan.racks))).any(1)
        return {
            "robots": torch.stack([cells // plan.n_columns, cells % plan.n_columns], -1).float(),
            "directions": (torch.rand(agents) * 4).floor(),
            "loads": torch.zeros(agents),
            "racks": SHELF + is_requested.float(),
            "messages": torch.zeros(*agents, self.msg_bits),
            "has_delivered": torch.zeros(agents, dtype=torch.bool),
            "idle_steps": torch.zeros(n_envs),
        }

    def step(self, state: State, actions: Mapping[str, Tensor]) -> Transition:
        plan, action = self.get_floor_plan(), actions[GROUP]
        changes: State = {}
        if self.msg_bits:
            digits = 2 ** torch.arange(self.msg_bits - 1, -1, -1, device=action.device)
            changes["messages"] = (action.unsqueeze(-1) // digits % 2).float()
            action = action // 2**self.msg_bits

        robots = self._move(plan, state, action == FORWARD)
        directions = _turn(state["directions"], action)
        racks, loads = self._toggle_loads(plan, state, action == TOGGLE_LOAD)
        has_unloaded = (state["loads"] > EMPTY) & (loads == EMPTY)
        racks, loads, delivers = self._deliver(plan, robots, racks, loads)
        changes |= {"robots": robots, "directions": directions, "racks": racks, "loads": loads}

        reward = delivers.float()
        if self.reward_type == "global":
            reward = reward.sum(1)
        elif self.reward_type == "two_stage":  # The second half comes when the shelf is back.
            reward = (reward + (has_unloaded & state["has_delivered"])) / 2
            changes["has_delivered"] = (state["has_delivered"] & ~has_unloaded) | delivers
        terminated = None
        if self.max_inactivity_steps:
            changes["idle_steps"] = torch.where(delivers.any(1), 0, state["idle_steps"] + 1)
            terminated = changes["idle_steps"] >= self.max_inactivity_steps
        return Transition(changes, {GROUP: reward}, terminated)

    def _move(self, plan: FloorPlan, state: State, goes_forward: Tensor) -> Tensor:
        """Return the robots' new cells."""
        robots, directions = state["robots"], state["directions"]
        down = (directions == DOWN).float() - (directions == UP).float()
        right = (directions == RIGHT).float() - (directions == LEFT).float()
        ahead = robots + torch.stack([down, right], -1)
        ahead = ahead.clamp(min=0).minimum(robots.new_tensor([plan.n_rows, plan.n_columns]) - 1)
        is_shelf_ahead = (_is_on(plan, ahead, plan.racks) & (state["racks"] > EMPTY)[:, None]).any(
            2
        )
        is_stopped = is_shelf_ahead & (state["loads"] > EMPTY)
        wanted = torch.where((goes_forward & ~is_stopped).unsqueeze(-1), ahead, robots)
        moves = find_movers(_number_cells(plan, robots), _number_cells(plan, wanted))
        return torch.where(moves.unsqueeze(-1), wanted, robots)

    def _toggle_loads(
        self, plan: FloorPlan, state: State, toggles: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the racks and the loads, after robots have picked up and put down shelves."""
        racks, loads = state["racks"], state["loads"]
        # A loaded robot is never on a standing shelf, so both come down to an exchange.
        exchanges = _is_on(plan, state["robots"], plan.racks) & toggles.unsqueeze(2)
        new_racks, new_loads = racks, []
        for exchange, load in zip(exchanges.unbind(1), loads.split(1, 1), strict=True):
            picked = torch.where(exchange, racks, HIGHWAY).amax(1, keepdim=True)
            new_loads.append(torch.where(picked == HIGHWAY, load, picked))
            new_racks = torch.where(exchange, load, new_racks)
        return new_racks, torch.cat(new_loads, 1)

    def _deliver(
        self, plan: FloorPlan, robots: Tensor, racks: Tensor, loads: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the racks and the loads with the new requests, and which robots deliver."""
        delivers = torch.zeros_like(loads, dtype=torch.bool)
        for is_on_goal in _is_on(plan, robots, plan.goals).unbind(2):
            delivers_here = is_on_goal & (loads == REQUESTED)
            shelves = torch.cat([racks, loads], 1)
            is_next = choose_among(shelves == SHELF) & delivers_here.any(1, keepdim=True)
            racks, loads = torch.where(is_next, REQUESTED, shelves).tensor_split(
                [racks.shape[1]], 1
            )
            loads = torch.where(delivers_here, SHELF, loads)
            delivers = delivers | delivers_here
        return racks, loads, delivers

    def observe(self, state: State) -> Observation:
        """Describe each robot, and then each cell around it in row order.

        A robot is its x and y, whether it is loaded, its direction (one-hot), and whether it is on
        a highway. A cell is whether it has a robot, that robot's direction and message, whether it
        has a shelf, and whether that is requested. A cell without a robot reads as facing up.
        """
        plan, robots, loads = self.get_floor_plan(), state["robots"], state["loads"]
        shifts = torch.arange(-self.sensor_range, self.sensor_range + 1, device=robots.device)
        floor = self._look_around(plan, state, shifts)  # [n_envs, n_agents, n_cells]

        # is_there[env, observer, cell, robot]
        offsets = robots.unsqueeze(1) - robots.unsqueeze(2)
        is_in_line = offsets.unsqueeze(2) == shifts.view(-1, 1, 1)
        is_there = (is_in_line[:, :, :, None, :, 0] & is_in_line[:, :, None, :, :, 1]).flatten(2, 3)

        def find_in_cells(values: Tensor) -> Tensor:
            return (is_there * values[:, None, None]).amax(-1)

        shelves = torch.maximum(floor, find_in_cells(loads))
        features = [
            is_there.any(-1),
            *_one_hot_direction(find_in_cells(state["directions"])),
            *map(find_in_cells, state["messages"].unbind(-1)),
            shelves > EMPTY,
            shelves == REQUESTED,
        ]
        if self.normalised_coordinates:
            robots = robots / (robots.new_tensor([plan.n_rows, plan.n_columns]) - 1)
        own = [robots[..., 1], robots[..., 0], loads > EMPTY]
        own += [
            *_one_hot_direction(state["directions"]),
            floor[..., floor.shape[-1] // 2] == HIGHWAY,
        ]
        own_part, cells_part = (
            torch.stack([each.float() for each in part], -1) for part in (own, features)
        )
        return Observation({GROUP: torch.cat([own_part, cells_part.flatten(2)], -1)})

    def _look_around(self, plan: FloorPlan, state: State, shifts: Tensor) -> Tensor:
        """Return what stands on the cells around each robot, as `[n_envs, n_agents, n_cells]`."""
        racks, margin = state["racks"], self.sensor_range
        # Index 0 stands for the highways, and for the margin outside the warehouse.
        sources = {cell: i for i, cell in enumerate(plan.racks, start=1)}
        index = [
            [sources.get((row, column), 0) for column in range(-margin, plan.n_columns + margin)]
            for row in range(-margin, plan.n_rows + margin)
        ]
        contents = torch.cat([torch.full_like(racks[:, :1], HIGHWAY), racks], 1)
        grid = contents[:, torch.tensor(index, device=racks.device)]
        grid = grid.unsqueeze(1).expand(-1, self.n_agents, -1, -1)
        rows, columns = (state["robots"].long().unsqueeze(-1) + (shifts + margin)).unbind(2)
        band = grid.gather(2, rows.unsqueeze(3).expand(-1, -1, -1, grid.shape[3]))
        return band.gather(3, columns.unsqueeze(2).expand(-1, -1, len(shifts), -1)).flatten(2)

    def render(self, state: State) -> Any:
        return draw_warehouse(self.get_floor_plan(), state)


def _number_cells(plan: FloorPlan, cells: Tensor) -> Tensor:
    return cells[..., 0] * plan.n_columns + cells[..., 1]


def _is_on(plan: FloorPlan, cells: Tensor, places: list[tuple[int, int]]) -> Tensor:
    """Return whether each of `cells` is each of `places`, as `[n_envs, n_cells, n_places]`."""
    return _number_cells(plan, cells).unsqueeze(2) == _number_cells(plan, cells.new_tensor(places))


def _turn(directions: Tensor, action: Tensor) -> Tensor:
    turned = directions
    for turn, order in (
        (TURN_RIGHT, (UP, RIGHT, DOWN, LEFT)),
        (TURN_LEFT, (UP, LEFT, DOWN, RIGHT)),
    ):
        for i, after in enumerate(order):
            turned = torch.where((action == turn) & (directions == order[i - 1]), after, turned)
    return turned


def _one_hot_direction(directions: Tensor) -> list[Tensor]:
    return [directions == direction for direction in (UP, DOWN, LEFT, RIGHT)]

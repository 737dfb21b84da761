"""Level-Based Foraging (Christianos et al. 2020): players load food together on a grid.

Departures from lbforaging 2.0.0: the step limit is a truncation, a start does not depend on the
last episode, and food is placed whenever a cell is free, where the package gives up after 1,000
attempts. With `rules="paper"`, food levels are those of its versions 1.x.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from benchmarl.configuration.fields import Config, check_value, option
from benchmarl.environments.functional import (
    FunctionalEnv,
    Group,
    Observation,
    State,
    Transition,
    choose_among,
    sample_distinct,
)
from benchmarl.environments.gridworlds.drawing import draw_foraging
from benchmarl.errors import ConfigError

GROUP = "agent"
NONE, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
FOOD_RULES = ("paper", "v3")
# By default, the levels of this many of the weakest players bound the level of a food item.
N_WEAKEST = 3
_LEVEL_COUNTS = {
    "min_player_level": "players",
    "max_player_level": "players",
    "min_food_level": "max_num_food",
    "max_food_level": "max_num_food",
}


@dataclasses.dataclass
class Foraging(Config, FunctionalEnv):
    """The game. `conf/task/lbf` explains its options.

    Its state has the `[row, column]` of each player and food item in "players" and "food", and
    their levels in "player_levels" and "food_levels". Food that has been loaded has level 0.
    """

    field_size: list[int] = option([8, 8], "Rows and columns.", at_least=3)
    players: int = option(2, "Number of agents.", at_least=1)
    max_num_food: int = option(2, "Number of food items.", at_least=1)
    sight: int = option(8, "Cells seen in each direction.", at_least=0)
    force_coop: bool = option(False, "Whether all food has the highest level.")
    rules: str = option("paper", "The default highest food level.", choices=FOOD_RULES)
    min_player_level: Any = option(1, "One level, or a list with one for each player.")
    max_player_level: Any = option(2, "One level, or a list with one for each player.")
    min_food_level: Any = option(1, "One level, or a list with one for each item.")
    max_food_level: Any = option(None, "One level, a list with one for each item, or null.")
    penalty: float = option(0.0, "Penalty for failing to load.")
    normalize_reward: bool = option(True, "Whether a cleared field pays 1 in all.")
    observe_agent_levels: bool = option(True, "Whether players see their levels.")
    max_steps: int = option(50, "Steps until truncation.", at_least=1)

    def check_fields(self, where: str) -> None:
        super().check_fields(where)
        if len(self.field_size) != 2:
            raise ConfigError(f"{where}.field_size is {self.field_size}, not [rows, columns].")
        if self.players > self.field_size[0] * self.field_size[1]:
            raise ConfigError(f"{where}.players is {self.players}, but the field has fewer cells.")
        for name, count_name in _LEVEL_COUNTS.items():
            value, count = getattr(self, name), getattr(self, count_name)
            kind = int if isinstance(value, int | float | str) else list[int]
            if value is not None or name != "max_food_level":
                value = check_value(f"{where}.{name}", value, kind, {"at_least": 1})
                setattr(self, name, value)
            if isinstance(value, list) and len(value) != count:
                raise ConfigError(f"{where}.{name} is {value}, but {count_name} is {count}.")
        for low, high in (
            ("min_player_level", "max_player_level"),
            ("min_food_level", "max_food_level"),
        ):
            if getattr(self, high) and (self._get_levels(low) > self._get_levels(high)).any():
                raise ConfigError(f"{where}.{low} is above {where}.{high}.")
        weakest = self._get_levels("min_player_level").sort().values[:N_WEAKEST].sum()
        is_derived = self.max_food_level is None and not self.force_coop
        if is_derived and self._get_levels("min_food_level").max() > weakest:
            raise ConfigError(
                f"{where}.min_food_level is {self.min_food_level}, but the players' levels may "
                f"allow no food above {int(weakest)}. Lower it, or set {where}.max_food_level."
            )

    def get_groups(self) -> dict[str, Group]:
        return {GROUP: Group(self.players, Discrete(6))}

    def reset(self, n_envs: int) -> State:
        n_rows, n_columns = self.field_size
        cells = sample_distinct(n_envs, n_rows * n_columns, self.players)
        players = torch.stack([cells // n_columns, cells % n_columns], -1).float()
        bounds = self._shuffle_levels(n_envs, "min_player_level", "max_player_level")
        player_levels = _sample_between(*bounds)
        food, is_placed = self._place_food(players)
        food_levels = self._sample_food_levels(player_levels) * is_placed
        return {
            "players": players,
            "player_levels": player_levels,
            "food": food,
            "food_levels": food_levels,
            "total_food": food_levels.sum(1),
        }

    def _get_levels(self, name: str) -> Tensor:
        """Return an option's level for each player, or for each food item."""
        count = getattr(self, _LEVEL_COUNTS[name])
        return torch.tensor(getattr(self, name), dtype=torch.float32).expand(count)

    def _shuffle_levels(self, n_envs: int, *names: str) -> list[Tensor]:
        """Return each option's levels `[n_envs, count]`, dealt out in the same random order."""
        levels = [self._get_levels(name).expand(n_envs, -1) for name in names]
        if not any(isinstance(getattr(self, name), list) for name in names):
            return levels
        count = levels[0].shape[1]
        order = sample_distinct(n_envs, count, count)
        return [each.gather(1, order) for each in levels]

    def _sample_food_levels(self, player_levels: Tensor) -> Tensor:
        n_envs = len(player_levels)
        if self.max_food_level is not None:
            low, high = self._shuffle_levels(n_envs, "min_food_level", "max_food_level")
            return high if self.force_coop else _sample_between(low, high)
        is_weakest = _rank(player_levels) < N_WEAKEST
        high = (player_levels * is_weakest).sum(1, keepdim=True).expand(-1, self.max_num_food)
        if self.force_coop:
            return high
        (low,) = self._shuffle_levels(n_envs, "min_food_level")
        return _sample_between(low, torch.maximum(high - 1, low) if self.rules == "paper" else high)

    def _place_food(self, players: Tensor) -> tuple[Tensor, Tensor]:
        """Return a cell for each food item in turn, and whether there was room for it."""
        # Food is never on the border. The two broadcast to [n_envs, n_inner_rows, n_inner_columns].
        rows = torch.arange(1.0, self.field_size[0] - 1).view(1, -1, 1)
        columns = torch.arange(1.0, self.field_size[1] - 1).view(1, 1, -1)
        is_free = torch.ones(len(players), rows.numel(), columns.numel(), dtype=torch.bool)
        for player in players.unbind(1):
            row, column = player.view(-1, 2, 1, 1).unbind(1)
            is_free = is_free & ((rows != row) | (columns != column))
        food, is_placed = [], []
        for _ in range(self.max_num_food):
            is_chosen = choose_among(is_free.flatten(1)).view_as(is_free)
            row = (is_chosen.any(2, keepdim=True) * rows).sum(1, keepdim=True)
            column = (is_chosen.any(1, keepdim=True) * columns).sum(2, keepdim=True)
            food.append(torch.cat([row, column], 2))
            is_placed.append(row.view(-1) > 0)
            # Other food keeps out of the 3x3 block around it, and two cells away in a line.
            is_free = is_free & ((rows - row).abs() + (columns - column).abs() > 2)
        return torch.cat(food, 1), torch.stack(is_placed, 1)

    def step(self, state: State, actions: Mapping[str, Tensor]) -> Transition:
        action, players, food = actions[GROUP], state["players"], state["food"]
        food_levels = state["food_levels"].unsqueeze(1)  # [n_envs, 1, n_food]
        is_there = food_levels > 0

        # A move off the field or onto food is no move. Players that want the same cell all stay.
        down = (action == SOUTH).float() - (action == NORTH).float()
        right = (action == EAST).float() - (action == WEST).float()
        wanted = players + torch.stack([down, right], -1)
        is_inside = ((wanted >= 0) & (wanted < players.new_tensor(self.field_size))).all(-1)
        hits_food = ((_distances(wanted, food) == 0) & is_there).any(-1)
        wanted = torch.where((is_inside & ~hits_food).unsqueeze(-1), wanted, players)
        is_alone = (_distances(wanted, wanted) == 0).float().sum(-1, keepdim=True) == 1

        # The players that load next to an item take it, if their levels add up to its level.
        loads = (_distances(players, food) == 1) & is_there & (action == LOAD).unsqueeze(-1)
        efforts = loads * state["player_levels"].unsqueeze(-1)  # [n_envs, n_players, n_food]
        strength = efforts.sum(1, keepdim=True)
        is_taken = is_there & (strength >= food_levels)
        shares = efforts * food_levels
        if self.normalize_reward:
            shares = shares / (strength * state["total_food"].view(-1, 1, 1)).clamp(min=1)
        reward = torch.where(is_taken, shares, loads * -self.penalty).sum(-1)

        left = (food_levels * ~is_taken).squeeze(1)
        changes = {"players": torch.where(is_alone, wanted, players), "food_levels": left}
        return Transition(changes, {GROUP: reward}, terminated=(left == 0).all(1))

    def observe(self, state: State) -> Observation:
        """List `[row, column, level]` of the food in sight, and then of the players in sight.

        Positions count from the corner of the observer's view. Food is in row order, and the
        observer is the first player. Each list is filled up with `[-1, -1, 0]`.
        """
        players, food = state["players"], state["food"]
        corner = (players - self.sight).clamp(min=0).unsqueeze(2)  # [n_envs, n_players, 1, 2]

        food_levels = state["food_levels"].unsqueeze(1)
        offsets = food.unsqueeze(1) - players.unsqueeze(2)
        is_seen = (offsets.abs() <= self.sight).all(-1) & (food_levels > 0)
        cells = food[..., 0] * self.field_size[1] + food[..., 1]
        seen_food = _list_seen(food.unsqueeze(1) - corner, food_levels, is_seen, cells.unsqueeze(1))

        # The package's view of the players keeps its full size at the top and left borders.
        positions = players.unsqueeze(1) - corner
        is_seen = ((positions >= 0) & (positions <= 2 * self.sight)).all(-1)
        index = torch.arange(self.players, device=players.device)
        order = torch.where(index == index.unsqueeze(1), -1, index).unsqueeze(0)
        seen_players = _list_seen(positions, state["player_levels"].unsqueeze(1), is_seen, order)
        if not self.observe_agent_levels:
            seen_players = seen_players[..., :2]
        return Observation({GROUP: torch.cat([seen_food.flatten(2), seen_players.flatten(2)], 2)})

    def render(self, state: State) -> Any:
        return draw_foraging(self.field_size, state)


def _distances(cells: Tensor, others: Tensor) -> Tensor:
    """Return the Manhattan distances `[n_envs, n, m]` between `n` cells and `m` others."""
    return (cells.unsqueeze(2) - others.unsqueeze(1)).abs().sum(-1)


def _sample_between(low: Tensor, high: Tensor) -> Tensor:
    """Draw whole numbers uniformly, from `low` up to and including `high`."""
    return low + (torch.rand(low.shape) * (high - low + 1)).floor()


def _rank(values: Tensor) -> Tensor:
    """Return the position of each value in a stable sort of its row."""
    mine, theirs = values.unsqueeze(2), values.unsqueeze(1)
    index = torch.arange(values.shape[1])
    return torch.where(index < index.unsqueeze(1), theirs <= mine, theirs < mine).float().sum(-1)


def _list_seen(positions: Tensor, levels: Tensor, is_seen: Tensor, order: Tensor) -> Tensor:
    """Return `[n_envs, n_players, n, 3]`, in which the things that are seen come first.

    Args:
        positions: Where each player sees each of `n` things, `[n_envs, n_players, n, 2]`.
        levels: The things' levels. This and the next two broadcast to `[n_envs, n_players, n]`.
        is_seen: Whether a player sees a thing.
        order: The key by which the things are sorted.
    """
    is_earlier = order.unsqueeze(-2) < order.unsqueeze(-1)
    place = (is_earlier & is_seen.unsqueeze(-2)).float().sum(-1)
    entries = torch.cat([positions, levels.expand_as(is_seen).unsqueeze(-1)], -1)
    places = torch.arange(is_seen.shape[-1], device=is_seen.device)
    listed = entries.new_tensor([-1, -1, 0]).expand_as(entries)
    for i in range(len(places)):
        goes_here = is_seen[..., i, None] & (place[..., i, None] == places)
        listed = torch.where(goes_here.unsqueeze(-1), entries[..., i, None, :], listed)
    return listed

"""The JSON bodies of requests and answers. The OpenAPI page shows their docstrings."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Refused(Exception):
    """A request is refused with an HTTP status, and has no effect.

    Attributes:
        retry_after: If the request is fine but comes too early, the seconds to wait.
    """

    def __init__(self, status: int, message: str, retry_after: float | None = None):
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class Message(BaseModel):
    """The base of all bodies. It converts no types, and takes no unknown fields."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class StartEpisode(Message):
    """Opens an episode."""

    episode: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,64}$")
    """An id that no other episode has, so that a retry opens no second one. It is optional."""


class EpisodeRequest(Message):
    """A request within an open episode."""

    request: int = Field(ge=1, le=2**53)
    """1 for the episode's first request, and larger for each new one. A retry keeps its number."""


class Observed(EpisodeRequest):
    """A request that may have observations."""

    observations: dict[str, Any] = Field(default_factory=dict)
    """The final observation of each agent. Training needs them if the episode is truncated."""
    action_masks: dict[str, Any] = Field(default_factory=dict)
    """By agent, 1 for each legal action, if the task has masks outside its observations."""
    state: Any = None
    """The global state, if the task has one. Only training needs it."""


class GetAction(Observed):
    """Asks the policy for the actions of one step."""

    observations: dict[str, Any]
    """The observation of each agent that acts in this step."""


class LogAction(GetAction):
    """Reports a step whose actions were chosen elsewhere."""

    actions: dict[str, Any]
    """The action of each agent that acts in this step."""


class LogReturns(EpisodeRequest):
    """Reports rewards for the last step."""

    rewards: dict[str, float] = Field(default_factory=dict)
    """A reward for any of the agents. Those of several requests add up."""
    terminated: dict[str, bool] = Field(default_factory=dict)
    """True for each agent that is finished for good, while the episode may go on."""


class EndEpisode(Observed):
    """Closes an episode."""

    truncated: bool
    """False if the episode has terminated, and true if it was only cut off, as by a time limit."""


class Started(Message):
    """The answer that opens an episode."""

    episode: str
    """The episode's id."""


class Actions(Message):
    """The policy's choice."""

    actions: dict[str, Any]
    """A value of its action space for each agent that has a legal action."""


class Acknowledged(Message):
    """An empty answer. In training, the request is now in the journal on disk."""


class Refusal(Message):
    """The answer to a request that had no effect."""

    error: str
    """The cause."""
    retry_after: float | None = None
    """If training is behind, the seconds after which to send the same request again."""

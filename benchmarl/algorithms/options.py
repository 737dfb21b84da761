"""Config fields that several algorithms declare alike.

An algorithm's hyperparameters are declared once, in a dataclass named `...Fields`. The config
inherits it, and so does the algorithm, which thereby has each field as a typed attribute.
"""

from typing import Any

from tensordict.nn import NormalParamExtractor

from benchmarl.configuration.fields import keyword_only, option
from benchmarl.errors import ConfigError

# A compiled graph grows with n. For longer returns, GAE with a lambda of 1 is the better tool.
MAX_N_STEP = 100


def distance_option(subject: str) -> Any:
    """Declare a field that chooses a regression loss. `subject` begins its help."""
    return option(
        "l2",
        f"{subject}: l2 (squared error), l1 (absolute error) or smooth_l1 (Huber).",
        choices=("l1", "l2", "smooth_l1"),
    )


def shared_critic_option() -> Any:
    """Declare `share_param_critic`."""
    return option(True, "Share one critic among a group's agents. If false, each has its own.")


def normalize_advantages_option() -> Any:
    """Declare `normalize_advantages`."""
    return option(
        False, "Normalize each agent's advantages in a batch to mean 0 and standard deviation 1."
    )


def n_step_option() -> Any:
    """Declare the `n_step` of an on-policy algorithm that uses GAE by default."""
    help = (
        "Use n-step returns in place of GAE: the number of rewards in a value target before it "
        "bootstraps from a target critic, which moves once in each iteration. null uses GAE."
    )
    return keyword_only(option(None, help, at_least=1, at_most=MAX_N_STEP))


def cql_option() -> Any:
    """Declare `cql_weight`."""
    help = (
        "For offline data: the weight of conservative Q-learning's penalty on actions that the "
        "data lacks. 0 turns it off. Start with 1. A lower weight strays further from the data."
    )
    return keyword_only(option(0.0, help, at_least=0))


def tanh_option() -> Any:
    """Declare a field that switches the tanh on continuous actions."""
    return option(True, "Squash continuous actions into their bounds with tanh.")


def scale_mapping_option() -> Any:
    """Declare `scale_mapping`. A config that has it calls `check_scale_mapping`."""
    return option(
        "biased_softplus_1.0",
        "Function that turns the actor's output into a Gaussian policy's standard deviation: "
        "softplus, exp, relu, or biased_softplus_X, a softplus whose value at 0 is X.",
    )


def check_scale_mapping(name: str, where: str) -> None:
    """Raise `ConfigError` if TensorDict does not know `name`. `where` names the config."""
    try:
        NormalParamExtractor(scale_mapping=name)
    except (NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"{where}.scale_mapping is {name!r}. "
            "Use softplus, exp, relu or a name such as biased_softplus_1.0."
        ) from error

"""The private attributes of bsuite's environments that this package relies on."""

from __future__ import annotations

from typing import Any


def list_layers(env: Any) -> list[Any]:
    """Return an environment's reward wrapper, if it has one, and the environment inside."""
    inner = vars(env).get("_env")
    return [env] if inner is None else [env, inner]


def forget_episodes(env: Any, seed: int) -> None:
    """Make the next episode depend on `seed` alone, and `bsuite_info` count from it.

    bsuite seeds an environment only when it is created, and not at all in some experiments.
    """
    layers = list_layers(env)
    for depth, layer in enumerate(layers):
        if "_rng" in vars(layer):
            layer._rng.seed(len(layers) * seed + depth)
    for name in env.bsuite_info():
        setattr(layers[-1], f"_{name}", type(getattr(layers[-1], f"_{name}"))(0))


def share_images(env: Any, source: Any) -> None:
    """Let a copy of an MNIST environment use the 47 MB of images that `source` holds."""
    inner = list_layers(env)[-1]
    if "_images" in vars(inner):
        inner._images = list_layers(source)[-1]._images


def is_logged(episode: int) -> bool:
    """Return whether bsuite writes a row of its log after this many episodes."""
    from bsuite.utils import wrappers

    return wrappers._logarithmic_logging(episode)

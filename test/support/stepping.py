"""A simulator so small that `CompiledLoop` compiles it in no time, and a way to run it."""

import contextlib

import torch

from benchmarl.compilation.compiled_loop import CompiledLoop
from benchmarl.compilation.trace.object_state import ObjectGraph


class Toy:
    """A `Steppable`. Subclasses define `advance`, which returns an observation, and `reset`."""

    batch_size = 4
    episode_length = 5

    def __init__(self):
        self.clock = torch.zeros(())

    def reset(self):
        pass

    def step(self, inputs):
        self.clock += 1
        return {"observation": self.advance()}, {}, self.clock % self.episode_length == 0

    def reset_after_stop(self, inputs):
        self.reset()
        return inputs

    def objects(self):
        return ObjectGraph([self, *getattr(self, "bodies", ())])

    def guarded_objects(self):
        return [], []

    def patch_for_tracing(self, tracer):
        return contextlib.nullcontext()

    def rollback_on_exit(self):
        return self.objects().rollback_on_exit()


def observe(toy, compiler, steps):
    """Return the observations of `steps` steps with resets, which are compiled where possible."""
    loop, observations = CompiledLoop(toy, compiler), []
    while len(observations) < steps:
        if toy.clock % toy.episode_length == 0:
            toy.reset()
        if result := loop.run({}, steps - len(observations)):
            observations += result[0]["observation"].clone()
        else:
            with loop.replay_failed_step():
                observations.append(toy.step({})[0]["observation"].clone())
    return torch.stack(observations)


def observe_split(cls, make_compiler, steps, split_at):
    """Do what `observe` does, but go on from saved states in new objects after `split_at` steps."""
    toy, compiler = cls(), make_compiler()
    first = observe(toy, compiler, split_at)
    saved, restored = toy.objects(), make_compiler()
    with torch.random.fork_rng():
        toy = cls()
    toy.objects().load(saved.nodes, [tensor.clone() for tensor in saved.tensors])
    restored.load_state_dict(compiler.state_dict())
    return torch.cat([first, observe(toy, restored, steps - split_at)]), restored

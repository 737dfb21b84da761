"""Each private name of TorchRL that the package relies on exists, and does what we expect."""

import pytest
import torch
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, EnvBase, SerialEnv, VmasEnv, VmasWrapper
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from vmas.simulator.environment import Environment

from benchmarl import torchrl_internals as internals


def make_env():
    return VmasEnv("simple", num_envs=1)


def test_a_wrapper_holds_the_simulators_environment():
    assert isinstance(internals.get_wrapped_env(make_env()), Environment)


def test_the_cached_attributes_exist():
    env = make_env().append_transform(Compose())
    assert set(internals.CACHE_ATTRIBUTES) <= {*vars(env), *vars(env.transform)}


def test_inner_environments_are_where_we_look_for_them():
    serial = SerialEnv(1, make_env)
    serial.reset()
    for holder, name in zip((make_env(), serial), internals.INNER_ENV_ATTRIBUTES, strict=True):
        assert name in vars(holder)
    assert [len(internals.list_serial_envs(env)) for env in (make_env(), serial)] == [0, 1]


@pytest.mark.parametrize(
    ("wrap", "calls"),
    [(internals.wrap_step, 3), (internals.wrap_reset, 1), (internals.wrap_set_seed, 1)],
)
def test_a_rollout_calls_the_wrapped_method(wrap, calls):
    env, seen = make_env(), []

    def count_calls(method):
        return lambda *args, **kwargs: seen.append(1) or method(*args, **kwargs)

    wrap(env, count_calls)
    env.set_seed(0)
    env.rollout(3)
    assert len(seen) == calls


def test_the_check_after_a_reset_is_skipped_only_where_it_cannot_raise():
    env = make_env()
    assert env._allow_done_after_reset
    env._allow_done_after_reset = False
    is_done = env.reset().set("done", torch.ones(1, 1, dtype=torch.bool))
    with internals.skip_needless_done_check(env), pytest.raises(RuntimeError, match="done"):
        env._reset_check_done(None, is_done)
    env._allow_done_after_reset = True
    with internals.skip_needless_done_check(env):
        env._reset_check_done(None, None)
    assert "_reset_check_done" not in vars(env)


def test_an_override_of_reset_is_noticed():
    env = make_env()
    assert internals.overrides_reset(env, EnvBase)
    assert not internals.overrides_reset(env, VmasWrapper)


def test_a_target_updater_has_its_tensors_and_methods_where_we_look_for_them():
    loss = DQNLoss(QValueActor(nn.Linear(2, 2), action_space="one-hot"), action_space="one-hot")
    updater = SoftUpdate(loss, tau=0.1)
    assert len({tensor.data_ptr() for tensor in internals.list_updated_tensors(updater)}) == 4
    assert all(map(callable, internals.get_step_methods(updater)))


def test_a_buffers_transform_and_state_have_the_expected_names():
    buffer = ReplayBuffer(storage=LazyTensorStorage(5), batch_size=2, transform=Compose())
    assert internals.get_buffer_transform(buffer) is buffer.transform
    buffer.extend(torch.arange(3))
    state = buffer.state_dict()
    assert internals.BUFFER_SAMPLER in state
    assert internals.get_stored_data(buffer.storage).shape == (5,)
    assert not internals.has_own_generator(buffer)
    assert state[internals.BUFFER_BATCH_SIZE] == 2
    assert state[internals.BUFFER_STORAGE][internals.STORAGE_LENGTH] == 3
    assert state[internals.BUFFER_STORAGE][internals.STORAGE_DATA][:3].tolist() == [0, 1, 2]
    internals.set_stored_length(buffer, 2)
    buffer.extend(torch.tensor([7]))
    assert (buffer[:].tolist(), buffer.write_count) == ([0, 1, 7], 3)

"""Time our own IPPO loop on JaxMARL's simple_spread, at the sizes of the workload `small`.

This is not JaxMARL's IPPO, because its packages leave out the training scripts. It follows their
style: a whole iteration under one `jit`, with `vmap` over environments and `scan` over steps and
updates. It prints the seconds per iteration. `speed.py` and `gpu.py` run it in its own virtual
environment.
"""

import argparse
import functools
import time

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import jaxmarl
import optax

STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
GAMMA, LAMBDA, CLIP = 0.99, 0.9, 0.2

env = jaxmarl.make("MPE_simple_spread_v3")
optimizer = optax.chain(optax.clip_by_global_norm(5.0), optax.adam(1e-3))


class ActorCritic(nn.Module):
    """Separate 64x64 MLPs for the policy and the value, shared by all agents."""

    @nn.compact
    def __call__(self, observation: jax.Array) -> tuple[distrax.Categorical, jax.Array]:
        def mlp(outputs: int) -> jax.Array:
            hidden = nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(observation))))
            return nn.Dense(outputs)(hidden)

        n_actions = env.action_space(env.agents[0]).n
        return distrax.Categorical(logits=mlp(n_actions)), mlp(1)[..., 0]


network = ActorCritic()


def stack_agents(values: dict) -> jax.Array:
    return jnp.stack([values[agent] for agent in env.agents], axis=1)


def collect(params: dict, env_carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
    """Collect one batch. `env_carry` is the current observation and the environments' state."""

    def step(env_carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
        (observation, state), (action_key, step_key) = env_carry, jax.random.split(key)
        policy, value = network.apply(params, observation)
        action, log_prob = policy.sample_and_log_prob(seed=action_key)
        actions = {agent: action[:, i] for i, agent in enumerate(env.agents)}
        observations, state, reward, done, _ = jax.vmap(env.step)(
            jax.random.split(step_key, len(action)), state, actions
        )
        transition = observation, action, log_prob, value, stack_agents(reward), stack_agents(done)
        return (stack_agents(observations), state), transition

    return jax.lax.scan(step, env_carry, jax.random.split(key, STEPS))


def compute_gae(value: jax.Array, reward: jax.Array, done: jax.Array, last: jax.Array) -> jax.Array:
    def step_back(later: tuple, transition: tuple) -> tuple[tuple, jax.Array]:
        (advantage, next_value), (value, reward, done) = later, transition
        advantage = reward - value + GAMMA * (1 - done) * (next_value + LAMBDA * advantage)
        return (advantage, value), advantage

    return jax.lax.scan(step_back, (0 * last, last), (value, reward, done), reverse=True)[1]


def compute_loss(params: dict, minibatch: list) -> jax.Array:
    observation, action, old_log_prob, advantage, target = minibatch
    policy, value = network.apply(params, observation)
    ratio = jnp.exp(policy.log_prob(action) - old_log_prob)
    surrogate = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return jnp.square(value - target).mean() - surrogate.mean()


def iterate(train_state: tuple, env_carry: tuple, key: jax.Array) -> tuple:
    """Collect a batch, and run all epochs of updates on it."""
    key, collection_key, order_key = jax.random.split(key, 3)
    env_carry, (*acted, value, reward, done) = collect(train_state[0], env_carry, collection_key)
    advantage = compute_gae(value, reward, done, network.apply(train_state[0], env_carry[0])[1])
    columns = [x.reshape(-1, *x.shape[2:]) for x in (*acted, advantage, advantage + value)]

    def update(train_state: tuple, indices: jax.Array) -> tuple[tuple, None]:
        params, optimizer_state = train_state
        gradients = jax.grad(compute_loss)(params, [column[indices] for column in columns])
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    permutations = [
        jax.random.permutation(k, len(columns[0])) for k in jax.random.split(order_key, EPOCHS)
    ]
    train_state, _ = jax.lax.scan(
        update, train_state, jnp.stack(permutations).reshape(EPOCHS * MINIBATCHES, -1)
    )
    return train_state, env_carry, key


def start_run(key: jax.Array, n_envs: int) -> tuple:
    """Return the arguments of the first call of `iterate`."""
    key, reset_key, weights_key = jax.random.split(key, 3)
    observations, state = jax.vmap(env.reset)(jax.random.split(reset_key, n_envs))
    params = network.init(weights_key, stack_agents(observations))
    return (params, optimizer.init(params)), (stack_agents(observations), state), key


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--envs", type=int, default=16, help="environments of each run")
    parser.add_argument("--seeds", type=int, default=1, help="runs that train under one `vmap`")
    parser.add_argument("--iterations", type=int, default=100, help="iterations that are timed")
    args = parser.parse_args()
    key, start_one = jax.random.key(0), functools.partial(start_run, n_envs=args.envs)
    if args.seeds == 1:
        run, step = jax.jit(start_one)(key), jax.jit(iterate)
    else:
        run = jax.jit(jax.vmap(start_one))(jax.random.split(key, args.seeds))
        step = jax.jit(jax.vmap(iterate))
    for count in (3, args.iterations):  # The first pass is the warm-up, and the second is timed.
        start = time.perf_counter()
        for _ in range(count):
            run = step(*run)
        jax.block_until_ready(run)
    print((time.perf_counter() - start) / args.iterations)


if __name__ == "__main__":
    main()

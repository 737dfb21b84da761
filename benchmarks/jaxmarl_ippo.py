"""IPPO on JaxMARL's simple_spread at the sizes of `small`. Prints an iteration's seconds.

JaxMARL's packages leave out its training scripts, so this is IPPO as they write it: a whole
iteration under one `jit`, with `vmap` over environments and `scan` over steps and updates.
`speed.py` runs it in an environment of its own.
"""

import time

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import jaxmarl
import optax

ENVS, STEPS, EPOCHS, MINIBATCH, ITERATIONS = 16, 128, 4, 512, 100
GAMMA, LAMBDA, CLIP = 0.99, 0.9, 0.2

env = jaxmarl.make("MPE_simple_spread_v3")
optimiser = optax.chain(optax.clip_by_global_norm(5.0), optax.adam(1e-3))


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, observation: jax.Array) -> tuple[distrax.Categorical, jax.Array]:
        def perceptron(outputs: int) -> jax.Array:
            hidden = nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(observation))))
            return nn.Dense(outputs)(hidden)

        n_actions = env.action_space(env.agents[0]).n
        return distrax.Categorical(logits=perceptron(n_actions)), perceptron(1)[..., 0]


network = ActorCritic()


def by_agent(values: dict) -> jax.Array:
    return jnp.stack([values[agent] for agent in env.agents], axis=1)


def collect(weights: dict, world: tuple, key: jax.Array) -> tuple[tuple, tuple]:
    def step(world: tuple, key: jax.Array) -> tuple[tuple, tuple]:
        (observation, state), (of_action, of_step) = world, jax.random.split(key)
        policy, value = network.apply(weights, observation)
        action, log_prob = policy.sample_and_log_prob(seed=of_action)
        actions = {agent: action[:, i] for i, agent in enumerate(env.agents)}
        seen, state, reward, done, _ = jax.vmap(env.step)(
            jax.random.split(of_step, ENVS), state, actions
        )
        row = observation, action, log_prob, value, by_agent(reward), by_agent(done)
        return (by_agent(seen), state), row

    return jax.lax.scan(step, world, jax.random.split(key, STEPS))


def advantages(value: jax.Array, reward: jax.Array, done: jax.Array, last: jax.Array) -> jax.Array:
    def step_back(later: tuple, row: tuple) -> tuple[tuple, jax.Array]:
        (advantage, next_value), (value, reward, done) = later, row
        advantage = reward - value + GAMMA * (1 - done) * (next_value + LAMBDA * advantage)
        return (advantage, value), advantage

    return jax.lax.scan(step_back, (0 * last, last), (value, reward, done), reverse=True)[1]


def loss(weights: dict, minibatch: list) -> jax.Array:
    observation, action, old_log_prob, advantage, target = minibatch
    policy, value = network.apply(weights, observation)
    ratio = jnp.exp(policy.log_prob(action) - old_log_prob)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return jnp.square(value - target).mean() - gain.mean()


@jax.jit
def iterate(learner: tuple, world: tuple, key: jax.Array) -> tuple:
    key, of_collection, of_order = jax.random.split(key, 3)
    world, (*acted, value, reward, done) = collect(learner[0], world, of_collection)
    advantage = advantages(value, reward, done, network.apply(learner[0], world[0])[1])
    columns = [x.reshape(-1, *x.shape[2:]) for x in (*acted, advantage, advantage + value)]

    def update(learner: tuple, rows: jax.Array) -> tuple[tuple, None]:
        weights, moments = learner
        gradients = jax.grad(loss)(weights, [column[rows] for column in columns])
        changes, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(weights, changes), moments), None

    orders = [jax.random.permutation(k, ENVS * STEPS) for k in jax.random.split(of_order, EPOCHS)]
    learner, _ = jax.lax.scan(update, learner, jnp.stack(orders).reshape(-1, MINIBATCH))
    return learner, world, key


def main() -> None:
    key, of_world, of_weights = jax.random.split(jax.random.key(0), 3)
    seen, state = jax.vmap(env.reset)(jax.random.split(of_world, ENVS))
    weights = network.init(of_weights, by_agent(seen))
    run = (weights, optimiser.init(weights)), (by_agent(seen), state), key
    for count in (3, ITERATIONS):  # Warm-up, and then the timed ones.
        start = time.perf_counter()
        for _ in range(count):
            run = iterate(*run)
        jax.block_until_ready(run)
    print((time.perf_counter() - start) / ITERATIONS)


if __name__ == "__main__":
    main()

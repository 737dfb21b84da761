"""Our own MAPPO loop in pure JAX, on JaxMARL's SMAX. `smax.py` runs it in a process of its own.

    python benchmarks/jaxmarl_mappo.py MAP {gru,mlp}

This is not JaxMARL's MAPPO, because its packages leave out the training scripts. It has that
script's settings and style: a whole iteration under one `jit`. For each line on its input, it runs
one iteration, and prints the seconds that it took.

It is spared some of that script's work, as our library is: the critic runs once for the team and
not for each agent, and a GRU's input is projected for all steps at once.
"""

import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

ENVS, STEPS, EPOCHS, MINIBATCHES, WIDTH = 128, 128, 4, 4, 128
GAMMA, LAMBDA, CLIP, VALUE_WEIGHT = 0.99, 0.95, 0.2, 0.5
# This leaves only matrix products to XLA's kernel library, whose sums slow the simulator down. It
# makes the loop about 15% faster with MLPs, and 5% slower with GRUs, which therefore go without.
MLP_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

env = HeuristicEnemySMAX(scenario=map_name_to_scenario(sys.argv[1]))
is_recurrent = sys.argv[2] == "gru"
optimizer = optax.chain(optax.clip_by_global_norm(0.25), optax.adam(2e-3, eps=1e-5))


class Inputs(NamedTuple):
    """What the networks read. Each array is shaped [..., envs, agents or 1, features]."""

    observation: jax.Array
    action_mask: jax.Array
    world_state: jax.Array
    is_first: jax.Array


def init_network(key: jax.Array, n_inputs: int, n_outputs: int) -> dict:
    """Return the weights of an embedding, a GRU if there is one, a hidden layer and the output."""
    shapes = {"embed": (n_inputs, WIDTH), "hidden": (WIDTH, WIDTH), "out": (WIDTH, n_outputs)}
    if is_recurrent:
        shapes |= {"gru_input": (WIDTH, 3 * WIDTH), "gru_hidden": (WIDTH, 3 * WIDTH)}
    keys = jax.random.split(key, len(shapes))
    return {
        name: (jax.random.uniform(k, shape, minval=-1) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for k, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def apply_network(params: dict, hidden: jax.Array, x: jax.Array, is_first: jax.Array) -> tuple:
    """Return the last hidden state and the outputs, for inputs that have time first."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        weight, bias = params[name]
        return (x.reshape(-1, len(weight)) @ weight + bias).reshape(*x.shape[:-1], -1)

    def advance(hidden: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
        from_input, is_first = step
        hidden = jnp.where(is_first, 0, hidden)
        reset_x, update_x, new_x = jnp.split(from_input, 3, -1)
        reset_h, update_h, new_h = jnp.split(linear("gru_hidden", hidden), 3, -1)
        new = jnp.tanh(new_x + jax.nn.sigmoid(reset_x + reset_h) * new_h)
        hidden = new + jax.nn.sigmoid(update_x + update_h) * (hidden - new)
        return hidden, hidden

    x = jax.nn.relu(linear("embed", x))
    if is_recurrent:
        hidden, x = jax.lax.scan(advance, hidden, (linear("gru_input", x), is_first))
    return hidden, linear("out", jax.nn.relu(linear("hidden", x)))


def run_actor(params: dict, hidden: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    hidden, logits = apply_network(params, hidden, inputs.observation, inputs.is_first)
    return hidden, jax.nn.log_softmax(jnp.where(inputs.action_mask, logits, -1e10))


def run_critic(params: dict, hidden: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    return apply_network(params, hidden, inputs.world_state, inputs.is_first)


def observe(observations: dict, state: object, is_first: jax.Array) -> Inputs:
    by_agent = observations, jax.vmap(env.get_avail_actions)(state)
    stacked = (jnp.stack([values[agent] for agent in env.agents], 1) for values in by_agent)
    return Inputs(*stacked, observations["world_state"][:, None], is_first[:, None, None])


def add_time(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: x[None], inputs)


def collect(actor: dict, carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
    """Collect a batch. `carry` is the inputs, the environments' state and the actor's."""

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
        (inputs, state, hidden), (action_key, step_key) = carry, jax.random.split(key)
        hidden, (log_probs,) = run_actor(actor, hidden, add_time(inputs))
        action = jax.random.categorical(action_key, log_probs)[..., None]
        actions = {agent: action[:, i, 0] for i, agent in enumerate(env.agents)}
        keys = jax.random.split(step_key, ENVS)
        observations, state, rewards, dones, _ = jax.vmap(env.step)(keys, state, actions)
        after = observe(observations, state, dones["__all__"])
        log_prob, reward = jnp.take_along_axis(log_probs, action, -1), rewards[env.agents[0]]
        transition = inputs, action, log_prob, reward[:, None, None], after.is_first
        return (after, state, hidden), transition

    return jax.lax.scan(step, carry, jax.random.split(key, STEPS))


def compute_gae(value: jax.Array, reward: jax.Array, done: jax.Array, last: jax.Array) -> jax.Array:
    def step_back(later: tuple, transition: tuple) -> tuple[tuple, jax.Array]:
        (advantage, next_value), (value, reward, done) = later, transition
        advantage = reward - value + GAMMA * ~done * (next_value + LAMBDA * advantage)
        return (advantage, value), advantage

    return jax.lax.scan(step_back, (0 * last, last), (value, reward, done), reverse=True)[1]


def compute_loss(params: tuple, hidden: tuple, minibatch: tuple) -> jax.Array:
    inputs, action, old_log_prob, old_value, advantage, target = minibatch
    log_probs = run_actor(params[0], hidden[0], inputs)[1]
    ratio = jnp.exp(jnp.take_along_axis(log_probs, action, -1) - old_log_prob)
    surrogate = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    value = run_critic(params[1], hidden[1], inputs)[1]
    clipped = old_value + (value - old_value).clip(-CLIP, CLIP)
    error = jnp.maximum(jnp.square(value - target), jnp.square(clipped - target))
    return VALUE_WEIGHT * error.mean() - surrogate.mean()


def iterate(train_state: tuple, carry: tuple, critic_hidden: jax.Array, key: jax.Array) -> tuple:
    """Collect a batch, and run all epochs of updates on it."""
    key, collection_key, order_key = jax.random.split(key, 3)
    (actor, critic), first_hidden = train_state[0], (carry[2], critic_hidden)
    carry, (inputs, action, log_prob, reward, done) = collect(actor, carry, collection_key)
    critic_hidden, value = run_critic(critic, critic_hidden, inputs)
    _, (last_value,) = run_critic(critic, critic_hidden, add_time(carry[0]))
    advantage = compute_gae(value, reward, done, last_value)
    normalized = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    batch = inputs, action, log_prob, value, normalized, advantage + value
    if not is_recurrent:  # Minibatches are then of frames, and not of sequences.
        batch = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), batch)

    def update(train_state: tuple, rows: jax.Array) -> tuple[tuple, None]:
        params, optimizer_states = train_state
        hidden = jax.tree.map(lambda x: x[rows], first_hidden) if is_recurrent else first_hidden
        minibatch = jax.tree.map(lambda x: x[:, rows], batch)
        gradients = jax.grad(compute_loss)(params, hidden, minibatch)
        updates, states = zip(*map(optimizer.update, gradients, optimizer_states), strict=True)
        return (optax.apply_updates(params, updates), states), None

    n_rows = batch[1].shape[1]
    orders = [jax.random.permutation(k, n_rows) for k in jax.random.split(order_key, EPOCHS)]
    minibatches = jnp.stack(orders).reshape(EPOCHS * MINIBATCHES, -1)
    return jax.lax.scan(update, train_state, minibatches)[0], carry, critic_hidden, key


def start(key: jax.Array) -> tuple:
    """Return the arguments of the first iteration."""
    key, reset_key, actor_key, critic_key = jax.random.split(key, 4)
    observations, state = jax.vmap(env.reset)(jax.random.split(reset_key, ENVS))
    inputs = observe(observations, state, jnp.ones(ENVS, bool))
    params = (
        init_network(actor_key, inputs.observation.shape[-1], inputs.action_mask.shape[-1]),
        init_network(critic_key, inputs.world_state.shape[-1], 1),
    )
    carry = inputs, state, jnp.zeros((ENVS, env.num_agents, WIDTH))
    return (params, tuple(map(optimizer.init, params))), carry, jnp.zeros((ENVS, 1, WIDTH)), key


def main() -> None:
    run = jax.jit(start)(jax.random.key(0))
    options = MLP_OPTIONS if jax.default_backend() == "cpu" and not is_recurrent else None
    compiled = jax.jit(iterate).lower(*run).compile(options)
    for _ in sys.stdin:
        begun = time.perf_counter()
        run = jax.block_until_ready(compiled(*run))
        print("seconds", time.perf_counter() - begun, flush=True)


if __name__ == "__main__":
    main()

"""Steps per second of collecting from many environments: the policy, the simulators and storing, with no updates.

    python benchmarks/collecting.py [simulators] [free]

`simulators` has 16 environments take turns with two bare processes, each of which steps one dm_control
environment with the same actions and does nothing else. `free` has 1,024 environments that cost nothing.
"""

import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack, contextmanager

import numpy as np
from common import record, stored
from trainers import spread

ROUNDS, REPEAT = 5, 2


@contextmanager
def collector(*settings):
    import torch

    import canter
    from canter.cfgs.resolve import resolve
    from canter.training.ranks import Ranks
    from canter.training.setup import set_up
    from canter.utils import signals
    from canter.utils.devices import reusing_freed_memory

    settings = [*settings, "device=cpu", "random_episodes=0", "run_dir=unused"]
    with ExitStack() as cleanup, signals.deferred(), reusing_freed_memory():
        torch.set_num_threads(2)
        source = set_up(resolve(canter.load_config(*settings)), Ranks("cpu"), cleanup).source
        for _ in range(3):  # compiles the policy, where a run would
            source.collect(idle=True)
        yield source


def rate(source, calls):
    before, start = source.progress.env_step, time.perf_counter()
    for _ in range(calls):
        source.collect(idle=True)
    return round((source.progress.env_step - before) / (time.perf_counter() - start))


def bare(task, connection):
    """Plays the episodes that it is sent, through dm_control's own `step` and then through MuJoCo alone."""
    from canter.envs.rendering import without_opengl

    with without_opengl():
        from dm_control import suite

    env = suite.load(*task.split("-"))
    substeps = round(env.control_timestep() / env.physics.timestep())
    while request := connection.recv():
        physics_only, episodes = request
        for actions in episodes:
            env.reset()
            for action in actions.repeat(REPEAT, axis=0):
                if physics_only:
                    env.physics.set_control(action)
                    env.physics.step(substeps)
                else:
                    env.step(action)
        connection.send(True)


def bare_rate(pipes, episodes, physics_only):
    start = time.perf_counter()
    for index, pipe in enumerate(pipes):
        pipe.send((physics_only, episodes[index :: len(pipes)]))
    for pipe in pipes:
        pipe.recv()
    return round(REPEAT * sum(map(len, episodes)) / (time.perf_counter() - start))


def simulators():
    results, context = {}, multiprocessing.get_context("spawn")
    for task, decisions in ("walker-walk", 500), ("dog-run", 50):
        pipes = []
        for _ in range(2):
            ours, theirs = context.Pipe()
            context.Process(target=bare, args=(task, theirs), daemon=True).start()
            pipes.append(ours)
        limit = f"max_episode_steps={REPEAT * decisions}"
        for agent in "sac", "iqrl":
            with collector(f"agent={agent}", f"env={task}", "num_envs=16", limit) as source:
                rounds = []
                for _ in range(ROUNDS + 1):
                    times = {"canter": rate(source, decisions)}
                    played = [rows["action"][:-1] for rows in source.experience.online.episodes()][-32:-16]
                    times["dm_control"] = bare_rate(pipes, played, physics_only=False)
                    rounds.append(times | {"physics": bare_rate(pipes, played, physics_only=True)})
            results[f"{task}, {agent}"] = rounds = rounds[1:]
            shares = {
                key: spread([each["canter"] / each[key] for each in rounds])
                for key in ("dm_control", "physics")
            }
            print(
                task, agent, statistics.median(each["canter"] for each in rounds), "steps/s; share of", shares
            )
        for pipe in pipes:
            pipe.send(None)
    return results


def costless(num_envs):
    """Observations of walker-walk's size. Episodes last 100 to 300 steps, so some end at almost every step."""
    from gymnasium.spaces import Box
    from gymnasium.vector import AutoresetMode, VectorEnv

    class Costless(VectorEnv):
        single_action_space, metadata = Box(-1, 1, (6,)), {"autoreset_mode": AutoresetMode.DISABLED}
        seen, lengths = (
            np.ones((num_envs, 24), np.float32),
            np.random.default_rng(0).integers(100, 300, num_envs),
        )
        steps, never = np.zeros(num_envs), np.zeros(num_envs, bool)

        def reset(self, seed=None, options=None):
            self.steps[options["reset_mask"] if options else slice(None)] = 0
            return self.seen, {}

        def step(self, action):
            self.steps += 1
            return self.seen, self.seen[:, 0], self.steps == self.lengths, self.never, {}

    Costless.num_envs = num_envs
    return Costless()


def free():
    results = {}
    for agent, count in ("sac-small", 1024), ("sac", 1024), ("sac-small", 10_240):
        settings = [
            "env=custom",
            "env.factory=collecting:costless",
            "max_episode_steps=300",
            f"num_envs={count}",
        ]
        with collector(f"agent={agent}", *settings, "num_steps=4000000") as source:
            results[f"{agent}, {count}"] = rates = [
                rate(source, 512_000 // count) for _ in range(ROUNDS + 1)
            ][1:]
        print(agent, count, spread(rates), "steps/s")
    return results


if __name__ == "__main__":
    parts = {each.__name__: each for each in (simulators, free)}
    for name in sys.argv[1:] or parts:
        record("collecting", stored("collecting") | {name: parts[name]()})

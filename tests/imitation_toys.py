"""A task with two goals, scripted demonstrations of it, and tiny models in the Hugging Face format."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box

TEXTS = ["go left", "go right"]
STEPS = 10
ENV = ["env=custom", "env.factory=imitation_toys:TwoGoals", f"max_episode_steps={STEPS}"]
TINY = {
    "diffusion": ["agent=diffusion", "agent.widths=[32,32]", "agent.level_width=8", "agent.sampling_steps=4"],
    "unet": ["agent=diffusion", "agent.denoiser=unet", "agent.widths=[8,16]", "agent.sampling_steps=2"],
    "act": [
        "agent=act",
        "agent.width=16",
        "agent.feedforward=32",
        "agent.encoder_layers=1",
        "agent.latent_dim=4",
    ],
}
SHORT = [
    *("agent.horizon=4", "agent.n_action_steps=2", "agent.batch_size=8", "agent.vision.widths=[8]"),
    *(
        "agent.logging_freq=1",
        "agent.warmup_steps=2",
        "offline_steps=6",
        "num_eval_episodes=2",
        "valid_samples=20",
    ),
    *("agent.obs_types=[state]", "device=cpu", "precision=fp32"),
]


class TwoGoals(gymnasium.Env):
    """A point on a line must reach -1 on even seeds and 1 on odd ones. The action is where it goes next.

    Its state does not tell which. The instruction, the goal and a lamp in the `front` camera each do.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = Box(-2, 2, (1,))

    def __init__(self, speaks=True, pause=0.0):
        self.speaks, self.pause = speaks, pause

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.pause)
        self.x, self.side = self.np_random.uniform(-0.02, 0.02), 2 * (seed % 2) - 1
        return self.observe(), {}

    def step(self, action):
        self.x = float(np.clip(action[0], self.x - 0.25, self.x + 0.25))
        arrived = abs(self.x - self.side) < 0.3
        return self.observe(), float(arrived), False, False, {"success": arrived}

    def observe(self):
        lamp = np.zeros((16, 16, 3), np.uint8)
        lamp[:, slice(0, 8) if self.side < 0 else slice(8, 16), 0] = 255
        told = {"instruction": TEXTS[self.side > 0]} if self.speaks else {}
        return {
            "state": np.float32([self.x]),
            "front": lamp,
            "top": self.render(),
            "goal.state": [self.side],
            **told,
        }

    def render(self):
        frame = np.zeros((16, 24, 3), np.uint8)
        frame[:, int(np.clip(12 + 8 * self.x, 0, 23))] = 255
        return frame


class Dying(TwoGoals):
    def step(self, action):
        os.kill(os.getpid(), signal.SIGKILL)


def demonstrate(out, episodes=20, texts=TEXTS):
    from canter.buffers.episode import Episode
    from canter.buffers.formats.lerobot_writer import LeRobotWriter
    from canter.envs.observations import gather
    from canter.utils.spec import Feature, Spec

    env, keys = TwoGoals(), ("state", "pixels.front", "pixels.top")
    first = gather(env.reset(seed=0)[0])
    features = {key: Feature(first[key].shape, first[key].dtype.name) for key in keys}
    spec = Spec(features | {"instruction": Feature((), "int64")}, [-2.0], [2.0], instructions=texts, fps=10)
    writer, never = LeRobotWriter(out, spec, ""), np.zeros(STEPS, bool)
    for seed in range(episodes):
        seen, actions = [gather(env.reset(seed=seed)[0])], []
        for _ in range(STEPS):
            actions.append(np.float32([np.clip(env.x + 0.2 * env.side, -1, 1)]))
            seen.append(gather(env.step(actions[-1])[0]))
        observations = {key: np.stack([each[key] for each in seen]) for key in keys}
        observations["instruction"] = np.full(STEPS + 1, seed % 2)
        writer.add(Episode(observations, np.stack(actions), np.zeros(STEPS, np.float32), never, never))
    writer.commit()
    return out


def text_model(out):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "go", "left", "right", "now"]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(out)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(out)
    return out


def image_model(out):
    import torch
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    model = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic"))
    model.train()(torch.randn(4, 3, 16, 16))  # so that BatchNorm has statistics of its own
    model.save_pretrained(out)
    return out


def toy_agent(config, state=2, actions=1, **settings):
    """An agent for a state and actions from -1 to 1."""
    import torch

    from canter.utils.spec import Feature, Spec

    def stats(size):
        return {"mean": [0.0] * size, "std": [1.0] * size, "min": [-1.0] * size, "max": [1.0] * size}

    torch.manual_seed(0)
    known = {"state": stats(state), "action": stats(actions)}
    return config(**settings).build(
        Spec({"state": Feature((state,))}, [-1.0] * actions, [1.0] * actions, known)
    )


def toy_batch(agent, rows=8):
    import torch
    from tensordict import TensorDict

    window, generator = agent.window, torch.Generator().manual_seed(1)
    observation = {
        key: torch.rand(rows, len(window.observe_at), window.history, *feature.shape, generator=generator)
        for key, feature in agent.spec.observations.items()
    }
    action = torch.rand(rows, len(window.steps), agent.spec.action_dim, generator=generator)
    real = torch.ones(rows, len(window.steps), dtype=torch.bool)
    steps = {"action": action, "reward": real.float(), "terminated": ~real, "valid": real}
    return TensorDict({"observation": observation, **steps}, [rows])

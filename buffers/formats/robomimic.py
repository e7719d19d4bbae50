"""robomimic's HDF5, as also written by LIBERO, RoboCasa and Isaac Lab: data/demo_N in one file."""

import json
from functools import cached_property
from pathlib import Path

from canter.buffers.formats.base import RawEpisode, Source, number_by_name, shared_maximum
from canter.buffers.formats.hdf5 import add_arrays, arrays_in, open_hdf5, text
from canter.utils.errors import CanterError

ROBOSUITE = 1  # as a `type` in env_args


class Robomimic(Source):
    format = "robomimic"
    observation_prefix = "obs/"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.files = [root]
        with open_hdf5(root) as file:
            notes = file["data"].attrs
            self.demos = number_by_name(list(file["data"]))
            self.numbers = sorted(self.demos)
            numbers = {name: number for number, name in self.demos.items()}
            for split, mask in file.get("mask", {}).items():
                names = {text(name) for name in mask[()]}
                self.splits[split] = sorted(numbers[name] for name in names & numbers.keys())
                if absent := names - numbers.keys():
                    self.problems.append(f"{root}: mask/{split} lists {len(absent)} absent demo(s).")
            if notes.get("env_args"):
                self.env_args = json.loads(notes["env_args"])
                self.fps = (self.env_args or {}).get("env_kwargs", {}).get("control_freq")
            self.instruction = json.loads(notes.get("problem_info", "{}")).get("language_instruction", "")

    def read(self, number: int) -> RawEpisode:
        demo = open_hdf5(self.root)["data"][self.demos[number]]
        arrays = arrays_in(demo)
        timed = [array for key, array in arrays.items() if key.startswith("action")] or list(arrays.values())
        if not timed:
            raise CanterError(f"{self.root}: data/{self.demos[number]} is empty.")
        episode = RawEpisode(self.root, len(arrays.get("actions", timed[0])))
        add_arrays(episode, {key: array for key, array in arrays.items() if not key.startswith("next_obs/")})
        observed = [key for key in arrays if key.startswith("obs/")]
        if observed and all(len(arrays.get(f"next_{key}", ())) == episode.steps for key in observed):
            after = RawEpisode(self.root, 1)
            add_arrays(after, {key: arrays[f"next_{key}"] for key in observed}, start=episode.steps - 1)
            episode.append_final(after)
        if demo.attrs.get("num_samples", episode.steps) != episode.steps:
            episode.problems.append("have a num_samples other than their number of actions, which is used")
        episode.reward, episode.terminated = episode.flat("rewards"), episode.flat("dones")
        if "success" in demo.attrs:
            episode.success = bool(demo.attrs["success"])
        elif episode.reward is not None:  # robosuite pays 1 on success, with shaped rewards too
            episode.success = bool(episode.reward.max(initial=0) >= 1)
        episode.instruction = json.loads(demo.attrs.get("ep_meta", "{}")).get("lang") or self.instruction
        return episode

    def timed_out(self, episode: RawEpisode) -> bool:
        """robomimic may set `dones` at the end of every demonstration, however it ended."""
        args = self.env_args or {}
        if args.get("type") == ROBOSUITE and not episode.success:  # its tasks never end in failure
            return True
        limits = [args.get("env_kwargs", {}).get(key) for key in ("horizon", "max_episode_steps")]
        return episode.steps in limits or episode.steps == self._longest

    @cached_property
    def _longest(self) -> int | None:
        with open_hdf5(self.root) as file:
            flags = (file["data"].get(f"{name}/dones") for name in self.demos.values())
            return shared_maximum(each.size for each in flags if each is not None)

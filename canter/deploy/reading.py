"""From what a caller passes to the observations that a policy was trained on, matched by name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from canter.buffers.formats.base import short_name
from canter.envs.observations import Layout, as_image, entries_of
from canter.utils.errors import CanterError
from canter.utils.names import is_within, numbered, order, shown
from canter.utils.spec import ENV_STATE, GOAL, Spec

MAX_LAYOUTS = 64  # whose plans are kept


@dataclass(frozen=True)
class TrainingEnv:
    """How a run read its environment. The settings are those of `GymConfig` and `EnvConfig`."""

    state: list[str] | None = None
    separate: list[str] = field(default_factory=list)
    images: str = "any"
    state_names: list[str] | None = None
    action_names: list[str] | None = None
    sorts: bool = False  # format 1 joined an environment's dict in sorted order, and kept no names

    @classmethod
    def of_run(cls, settings: Mapping[str, Any]) -> "TrainingEnv | None":
        """From a run's `env` settings. None for a run without an environment."""
        if settings.get("simulator") == "none":
            return None
        if "state_names" not in settings:  # format 1, in which these four did not sort
            sorts = settings.get("simulator") not in ("pusht", "aloha", "metaworld", "robosuite")
            return cls(images="hwc", sorts=sorts)
        lists = ("state", "separate", "state_names", "action_names")
        listed = {key: settings[key] for key in lists if isinstance(settings.get(key), list)}
        return cls(**listed, images=settings.get("images", "any"))

    @classmethod
    def of_export(
        cls, description: Mapping[str, Any], spec: Spec, needs_rewards: bool
    ) -> "TrainingEnv | None":
        if "env" in description:
            return description["env"] and cls(**description["env"])
        # Format 1 did not say. Only an agent that learns from rewards shows it, by bounds that are not its dataset's.
        data = spec.stats.get("action")
        bounds = [spec.action_low, spec.action_high]
        from_data = data and np.allclose(bounds, [data["min"], data["max"]], rtol=2e-4, atol=2e-4)
        return cls(images="hwc", sorts=True) if needs_rewards and not from_data else None


class _Vector(NamedTuple):
    entries: list[str]  # which are joined
    places: list[int] | None = None  # of the policy's numbers among theirs


class _Plan(NamedTuple):
    vectors: dict[str, _Vector]
    images: dict[str, str]
    text: str | None


class Reader:
    """Decides once for each layout of entries where the policy's numbers are. Other entries are ignored."""

    def __init__(self, spec: Spec, optional: Sequence[str] = (), env: TrainingEnv | None = None) -> None:
        self.spec, self.optional, self.env = spec, optional, env
        self._plan_for = lru_cache(MAX_LAYOUTS)(self._plan)

    def __call__(self, raw: Any, instruction: str | None = None) -> dict[str, np.ndarray]:
        """New arrays, because a robot's driver may write its next reading into the same ones."""
        entries = entries_of(raw)
        values = dict(entries)
        layout = tuple([(name, value.shape, _kind(value)) for name, value in entries])
        plan, observation = self._plan_for(layout, instruction is not None), {}
        for key, (names, places) in plan.vectors.items():
            with np.errstate(over="ignore"):
                vector = np.concatenate([values[name] for name in names], axis=None, dtype=np.float32)
            vector = vector if places is None else vector[places]
            if not np.isfinite(vector).all():
                raise CanterError(f"The observation {key} is not finite.")
            observation[key] = vector.reshape(self.spec.observations[key].shape)
        for key, name in plan.images.items():
            value, shape = values[name], self.spec.observations[key].shape
            observation[key] = as_image(value, name, rearrange=value.shape != shape and value.ndim > 1)
            if observation[key].shape != shape:
                raise self._lacking(key, {name: value})
        if instruction is not None or plan.text is not None:
            text = np.asarray(instruction) if plan.text is None else values[plan.text]
            if text.dtype.kind != "U" or text.size != 1:
                raise CanterError("The instruction must be text.")
            observation["instruction"] = text.reshape(())
        return observation

    def _plan(self, layout: tuple[tuple[str, tuple[int, ...], str], ...], is_told: bool) -> _Plan:
        features, env = self.spec.observations, self.env or TrainingEnv()
        if is_told and "instruction" not in features:
            raise CanterError("This policy was trained without instructions, so it cannot follow one.")
        if repeated := [name for name, count in Counter(name for name, _, _ in layout).items() if count > 1]:
            raise CanterError(f"The observation has two entries named {repeated[0]}.")
        given = {name: np.broadcast_to(np.zeros((), kind), shape) for name, shape, kind in layout}
        read = Layout(given, any_images=env.images == "any")
        pictures = [name for name in read.images.values() if not is_within(name, env.state or ())]
        texts = [name for name, value in given.items() if value.dtype.kind == "U"]

        images = {key: self._camera(key, given, pictures) for key in features if features[key].is_image}
        numbers = {
            name: value.size for name, value in given.items() if name not in (*texts, *images.values())
        }
        apart = [*env.separate, "goal.state", "goal.pixels", "instruction", *features.keys() - {"state"}]
        free = {name: size for name, size in numbers.items() if not is_within(name, apart)}
        vectors = {}
        for key in (key for key in features if key not in images and key != "instruction"):
            own = {name: size for name, size in numbers.items() if is_within(name, [key])}
            if own or key not in self.optional:
                vectors[key] = self._vector(key, own, free, pictures, given)
        self._check_goal(vectors)

        if is_told or "instruction" not in features:
            return _Plan(vectors, images, None)
        if "instruction" not in given and len(texts) != 1:
            raise CanterError(
                "The policy needs an instruction. Pass it as the second argument, or as the entry `instruction`."
            )
        return _Plan(vectors, images, "instruction" if "instruction" in given else texts[0])

    def _camera(self, key: str, given: Mapping[str, np.ndarray], pictures: list[str]) -> str:
        """`pixels.top` may also be called `top`, or as LeRobot calls it. A lone camera may have any name."""
        short, features = key.removeprefix("pixels."), self.spec.observations
        if found := [name for name in (key, short) if name in given]:
            return found[0]
        cameras = [name for name in pictures if not name.startswith(GOAL) and name not in features]
        found = cameras if key == "pixels" else [name for name in cameras if short_name(name) == short]
        if len(found) != 1:
            raise self._lacking(key, given)
        return found[0]

    def _vector(
        self,
        key: str,
        own: dict[str, int],
        free: dict[str, int],
        pictures: list[str],
        given: Mapping[str, np.ndarray],
    ) -> _Vector:
        """`own` are the sizes of the entries at or below `key`, and `free` of those that are no other key's."""
        env, wanted = self.env or TrainingEnv(), self.spec.names_of(key)
        size = self.spec.observations[key].size
        for names, entries, prefix in self._namings(key, own, free):
            if vector := _by_name(names, entries, prefix):
                return vector

        candidates = [own]
        if key == "state":
            rest = {name: count for name, count in free.items() if name not in pictures}
            chosen = {
                name: free[name] for each in env.state or () for name in free if is_within(name, [each])
            }
            candidates.append(chosen if env.state else rest)
        for entries in filter(None, candidates):
            labels, total = _labels(entries), sum(entries.values())
            is_part = entries.keys() != {key} and not set(labels).isdisjoint(wanted)
            if is_part or not (_has_own_order(list(entries)) or (env.sorts and entries is not own)):
                continue
            if key == "state" and env.state_names and wanted and total == len(env.state_names):
                if total != size:  # the environment has more numbers than the policy takes
                    return _Vector(list(entries), _places(key, wanted, env.state_names))
                if env.state_names != wanted and not (entries is own and ENV_STATE in self.spec.names):
                    raise CanterError(
                        f"The policy's state is {shown(wanted)}, and its environment's was "
                        f"{shown(env.state_names)}, so an array could be either. Pass a dict of these names."
                    )
            if total == size:
                return _Vector(list(entries))

        entries = next(filter(None, candidates), {})
        if _has_own_order(list(entries)) and set(_labels(entries)).isdisjoint(wanted):
            raise self._lacking(key, given)
        labels = _labels(entries)
        _places(key, wanted, labels)
        raise CanterError(
            f"Cannot match by name: the policy's {key} has {size} numbers without names, but the observation has "
            f"{shown(labels)}. Pass them as one array under `{key}`, in the order in which the policy was trained."
        )

    def _namings(
        self, key: str, own: dict[str, int], free: dict[str, int]
    ) -> Iterator[tuple[list[str], dict[str, int], str]]:
        """The ways to find a vector: its numbers' names, the entries to look in, and a prefix that those may have."""
        spec, wanted = self.spec, self.spec.names_of(key)
        in_env = spec.names.get(ENV_STATE, []) if key.removeprefix(GOAL) == "state" else []
        for names in filter(None, (wanted, in_env)):
            if key == "state":
                yield names, free, ""
            yield names, own, f"{key}."
            yield names, own, ""
        # Positions and velocities often have the same names. A bare name is then that of a position.
        others = {name for other in spec.observations if other != key for name in spec.names_of(other)}
        if wanted and not own and not key.startswith(GOAL) and others.isdisjoint(wanted):
            yield wanted, free, ""

    def _check_goal(self, vectors: dict[str, _Vector]) -> None:
        """An environment's goal follows its own state, and a caller's follows `spec.names`."""
        state, goal = vectors.get("state"), vectors.get(f"{GOAL}state")
        if self.env and state and state.places and goal and goal.entries == [f"{GOAL}state"]:
            raise CanterError(
                f"The policy's state is {shown(self.spec.names_of('state'))}, which is not the order of these "
                "entries, so `goal.state` could follow either. Pass both as dicts, or both as arrays."
            )

    def _lacking(self, key: str, given: Mapping[str, np.ndarray]) -> CanterError:
        names = self.spec.names_of(key)
        got = shown([f"{name} {list(value.shape)}".strip() for name, value in given.items()])
        return CanterError(
            f"The policy needs the observation {key} {list(self.spec.observations[key].shape)}"
            f"{f', which is {shown(names)}' if names else ''}, but got {got}."
        )


def _kind(value: np.ndarray) -> str:
    """The dtype, without the length of a text."""
    return "U1" if value.dtype.kind == "U" else value.dtype.char


def _labels(entries: Mapping[str, int], prefix: str = "") -> list[str]:
    return [label for name, size in entries.items() for label in numbered(name.removeprefix(prefix), size)]


def _has_own_order(names: list[str]) -> bool:
    """Whether these entries are one array or one tuple, and not a dict that would have to be sorted."""
    stem = names[0].removesuffix("0") if names else ""
    is_tuple = stem[-1:] in ("", ".") and names == [f"{stem}{index}" for index in range(len(names))]
    return len(names) < 2 or is_tuple


def _places(key: str, wanted: list[str], labels: list[str]) -> list[int] | None:
    advice = f"Pass a dict with the policy's names, or one array in their order under `{key}`."
    return order(wanted, labels, (f"the policy's {key}", "the observation"), advice, spare=True)


def _by_name(wanted: list[str], entries: Mapping[str, int], prefix: str) -> _Vector | None:
    """None unless every wanted number is there."""
    stems = {*wanted, *(name.rpartition(".")[0] for name in wanted)}
    used = {name: size for name, size in entries.items() if name.removeprefix(prefix) in stems}
    labels = _labels(used, prefix)
    return _Vector(list(used), _places("vector", wanted, labels)) if set(wanted) <= set(labels) else None

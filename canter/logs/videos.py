"""Filming episodes as they are played."""

import logging
from collections.abc import Callable
from pathlib import Path

from tensordict import TensorDict

from canter.envs.env import Env
from canter.envs.rendering import CannotRender
from canter.utils.video import VideoFile

log = logging.getLogger(__name__)


class VideoRecorder:
    """Writes `<folder>/<kind>-<update>.mp4`. Where nothing can be drawn it says so once, and films nothing."""

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        self.folder, self.keep = folder, keep
        self.on_video: Callable[[str, Path], None] = lambda kind, path: None
        self._films: dict[str, tuple[VideoFile, Env]] = {}
        self._broken = False

    def start(self, kind: str, update: int, env: Env) -> None:
        """Film the episode that runs next in the first environment of `env`."""
        if not self._broken:
            path = self.folder / f"{kind}-{update:09d}.mp4"
            self._films[kind] = VideoFile(path, env.task_spec.fps or 30), env

    def film(self, kind: str, steps: TensorDict) -> None:
        if kind not in self._films or steps["stream"][0] != 0:
            return
        video, env = self._films[kind]
        try:
            video.add(env.frame(0))
        except CannotRender as error:
            log.warning(f"Videos are skipped. {error}")
            self._broken = True
            self.close()
            return
        if steps["next", "done"][0]:
            del self._films[kind]
            video.finish()
            self.on_video(kind, video.path)
            for old in sorted(self.folder.glob(f"{kind}-{'[0-9]' * 9}.mp4"))[
                : -self.keep if self.keep else 0
            ]:
                old.unlink()

    def close(self) -> None:
        while self._films:
            self._films.popitem()[1][0].discard()

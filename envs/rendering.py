"""Choosing MuJoCo's OpenGL backend. Importing MuJoCo reads MUJOCO_GL, and takes GLFW even with no display."""

import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from canter.utils.errors import CanterError

_PROBE = (
    "import mujoco; context = mujoco.GLContext(8, 8); context.make_current();"
    "mujoco.MjrContext(mujoco.MjModel.from_xml_string('<mujoco/>'), 0)"
)


class CannotRender(CanterError):
    pass


@contextmanager
def without_opengl() -> Iterator[None]:
    """Import simulators inside this, so that training from states works where OpenGL does not."""
    chosen = os.environ.get("MUJOCO_GL")
    os.environ["MUJOCO_GL"] = "disable" if chosen is None else chosen
    try:
        yield
    finally:  # robosuite overwrites it when it is imported
        os.environ.pop("MUJOCO_GL", None)
        os.environ.update({} if chosen is None else {"MUJOCO_GL": chosen})


def require_opengl() -> None:
    """Call before the first frame. Keeps a user's MUJOCO_GL; otherwise takes the first backend that draws."""
    chosen = os.environ.get("MUJOCO_GL")
    backends = [chosen] if chosen else ["cgl"] if sys.platform == "darwin" else ["egl", "osmesa"]
    backend = next(filter(_draws, backends), None)
    if backend is None:
        raise CannotRender(
            f"MuJoCo cannot render here with MUJOCO_GL={' or '.join(backends)}. Install a GPU's EGL driver or "
            "OSMesa (apt-get install libosmesa6), and leave MUJOCO_GL unset or set it to egl or osmesa."
        )
    if chosen:
        return
    os.environ["MUJOCO_GL"] = backend
    # These modules chose their backend when they were imported without OpenGL.
    for name in ("mujoco.rendering.classic.gl_context", "dm_control._render"):
        if name in sys.modules:
            importlib.reload(sys.modules[name])


@functools.cache
def _draws(backend: str) -> bool:
    # In another process, because a backend that fails can abort this one or poison later attempts.
    environment = {**os.environ, "MUJOCO_GL": backend}
    return (
        subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True).returncode == 0
    )

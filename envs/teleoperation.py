"""A person at a keyboard or a gamepad, for robots whose actions are x, y, z movements and, last, a gripper."""

import os
import signal
from contextlib import suppress
from typing import Any

import numpy as np

from canter.envs.base import Observation, Simulator
from canter.envs.operators import Command, Operator
from canter.envs.rendering import CannotRender
from canter.utils.errors import CanterError, require

WINDOW = (768, 384)
DEAD_ZONE = 0.1


class Person(Operator):
    """Shows the robot in a window. Closing the window is like Ctrl-C."""

    is_person = True
    controls: str

    def __init__(self, simulator: Simulator, demonstrating: bool) -> None:
        super().__init__(simulator, demonstrating)
        low, high = simulator.action_low, simulator.action_high
        if not np.allclose(low[:3], -high[:3]):
            raise CanterError(
                "A keyboard or gamepad needs actions that are movements, with bounds centred on zero. "
                "For this env, name your own operator: file.py:Class."
            )
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")  # OpenGL is the simulator's
        os.environ.setdefault("SDL_JOYSTICK_ALLOW_BACKGROUND_EVENTS", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
        self.pygame = require("pygame", "hil")
        self.pygame.display.init()
        self._window = self.pygame.display.set_mode(WINDOW)
        print(self.controls, flush=True)

    def reset(self) -> None:
        self.read(self.pygame.event.get(exclude=self.pygame.QUIT))  # a late verdict is not about this episode

    def read(self, events: list[Any]) -> tuple[bool, list[float], bool | None]:
        """Whether the person has taken over; x, y, z and the gripper in [-1, 1]; and their verdict."""
        raise NotImplementedError

    def command(self, observation: Observation, proposed: np.ndarray) -> Command:
        events = self.pygame.event.get()
        if any(event.type == self.pygame.QUIT for event in events):
            os.kill(os.getpid(), signal.SIGINT)
        taken, (*movement, gripper), success = self.read(events)
        taken = taken or self.demonstrating
        self._show(observation, taken)
        low, high = self.simulator.action_low, self.simulator.action_high
        unit = np.zeros(len(low))
        unit[-1] = gripper
        unit[:3] = movement[: len(low)]
        return Command(low + (high - low) * (unit + 1) / 2 if taken else None, success)

    def _show(self, observation: Observation, taken: bool) -> None:
        pygame = self.pygame
        views = [image for key, image in observation.items() if key.startswith("pixels")]
        with suppress(CannotRender):  # a real robot can be watched directly
            views = views or [self.simulator.render()]
        for index, view in enumerate(views):
            surface = pygame.surfarray.make_surface(
                np.broadcast_to(view[..., :3], (*view.shape[:2], 3)).swapaxes(0, 1)
            )
            width = WINDOW[0] // len(views)
            place = surface.get_rect().fit((index * width, 0, width, WINDOW[1]))
            self._window.blit(pygame.transform.scale(surface, place.size), place)
        pygame.draw.rect(self._window, "orange" if taken else "black", self._window.get_rect(), width=6)
        pygame.display.set_caption(f"canter: {'you are' if taken else 'the policy is'} in control")
        pygame.display.flip()

    def close(self) -> None:
        self.pygame.quit()


class Keyboard(Person):
    controls = (
        "Space: take over or hand back. Arrows: move. W, S: up, down. C, O: close, open the gripper. "
        "Enter: success. Backspace: give up the episode."
    )

    def __init__(self, simulator: Simulator, demonstrating: bool) -> None:
        super().__init__(simulator, demonstrating)
        if self.pygame.display.get_driver() == "offscreen":
            self.close()
            raise CanterError("operator=keyboard needs a display for its window, and there is none.")
        self._held: set[str] = set()
        self._taken = False

    def reset(self) -> None:
        super().reset()
        self._taken = False

    def read(self, events: list[Any]) -> tuple[bool, list[float], bool | None]:
        pygame, pressed = self.pygame, []
        for event in events:
            if event.type == pygame.KEYDOWN:
                pressed.append(pygame.key.name(event.key))
                self._held.add(pressed[-1])
            elif event.type == pygame.KEYUP:
                self._held.discard(pygame.key.name(event.key))
        self._taken ^= pressed.count("space") % 2 == 1
        keys = self._held.union(pressed)  # a tap between two decisions counts too
        pairs = ("down", "up"), ("right", "left"), ("w", "s"), ("c", "o")
        axes = [float(more in keys) - (less in keys) for more, less in pairs]
        return self._taken, axes, True if "return" in pressed else False if "backspace" in pressed else None


class Gamepad(Person):
    """SDL's controller database gives every known gamepad the layout of an Xbox pad."""

    controls = (
        "Hold RB: take over. Left stick: move. Right stick: up, down. RT, LT: close, open the gripper. "
        "Y: success. A: give up the episode."
    )

    def __init__(self, simulator: Simulator, demonstrating: bool) -> None:
        super().__init__(simulator, demonstrating)
        pads = self._pads = require("pygame._sdl2.controller", "hil")
        pads.init()
        found = [index for index in range(pads.get_count()) if pads.is_controller(index)]
        if not found:
            self.close()
            raise CanterError("operator=gamepad finds no gamepad. Plug one in, or set operator=keyboard.")
        self._pad = pads.Controller(found[0])

    def read(self, events: list[Any]) -> tuple[bool, list[float], bool | None]:
        pygame, pad = self.pygame, self._pad
        if not pad.attached():
            raise CanterError("The gamepad was unplugged, so nobody could take over.")
        names = "LEFTY", "LEFTX", "RIGHTY", "TRIGGERRIGHT", "TRIGGERLEFT"
        values = [pad.get_axis(getattr(pygame, f"CONTROLLER_AXIS_{name}")) / 32768 for name in names]
        x, y, down, close, release = (value * (abs(value) > DEAD_ZONE) for value in values)
        pressed = {event.button for event in events if event.type == pygame.CONTROLLERBUTTONDOWN}
        verdicts = {pygame.CONTROLLER_BUTTON_Y: True, pygame.CONTROLLER_BUTTON_A: False}
        success = next((verdict for button, verdict in verdicts.items() if button in pressed), None)
        taken = bool(pad.get_button(pygame.CONTROLLER_BUTTON_RIGHTSHOULDER))
        return taken, [x, y, -down, float(close > 0.5) - (release > 0.5)], success

    def close(self) -> None:
        self._pads.quit()
        super().close()

"""A figure's build, pose and place in the frame.

Body coordinates have their origin at the base of the neck, y downwards, and half the shoulder
width as their unit.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from tools.drawing.canvas import WIDTH, Array, points, rotation

SHOULDER, ELBOW, WRIST, FINGERTIPS = 0.0, 1.5, 2.8, 3.45
TORSO_LEVELS = (0.3, 1.1, 2.1, 3.1, 4.0, 7.0)

# Chance, then the ranges of the upper arm's and the forearm's angle outwards from hanging.
_ARM_POSES = {
    "hanging": (0.56, (0.0, 0.25), (-0.25, 0.2)),
    "pocket": (0.19, (0.1, 0.45), (-0.8, -0.2)),
    "hip": (0.09, (0.4, 0.85), (-1.2, -0.5)),
    "crossing": (0.09, (0.0, 0.3), (-1.9, -0.9)),
    "to face": (0.03, (0.0, 0.4), (-3.0, -2.4)),
    "away": (0.025, (0.3, 0.9), (0.2, 1.0)),
    "raised": (0.015, (1.7, 2.6), (3.6, 4.4)),
}


@dataclass(frozen=True)
class Arm:
    side: int
    joints: Array
    thickness: float
    in_front: bool

    def radius(self, along: Array) -> Array:
        stations = [-0.25, -0.17, 0, 0.3, 1.4, 1.85, WRIST, 3.08, FINGERTIPS]
        radii = [0.03, 0.15, 0.22, 0.24, 0.175, 0.18, 0.11, 0.165, 0.07]
        return self.thickness * np.interp(along, stations, radii)

    def centre(self, along: Array) -> Array:
        shoulder, elbow, wrist = self.joints
        upper, lower = (elbow - shoulder) / ELBOW, (wrist - elbow) / (WRIST - ELBOW)
        past_elbow = (along - ELBOW)[..., None]
        return np.asarray(elbow + np.where(past_elbow < 0, upper, lower) * past_elbow)

    def place(self, along: Array, outwards: Array) -> Array:
        tangent = self.centre(along + 0.25) - self.centre(along - 0.25)
        normal = tangent[..., ::-1] * [self.side, -self.side]
        normal /= np.linalg.norm(normal, axis=-1, keepdims=True)
        return np.asarray(self.centre(along) + normal * outwards[..., None])


def bend_arm(shoulder: Array, side: int, angles: Array, reach: ArrayLike = (1, 1)) -> Array:
    """Shoulder, elbow and wrist."""
    lengths = np.array([ELBOW, WRIST - ELBOW]) * np.asarray(reach)
    bones = points(side * np.sin(angles), np.cos(angles)) * lengths[:, None]
    return np.cumsum([shoulder, *bones], 0)


@dataclass(frozen=True)
class Body:
    origin: Array
    unit: float
    lean: float
    turn: float
    sway: float
    tilt: float
    half_widths: Array
    hem: float

    def half_width(self, y: ArrayLike) -> Array:
        y = np.asarray(y)
        return np.asarray(
            sum(np.interp(y + shift, TORSO_LEVELS, self.half_widths) for shift in (-0.2, 0, 0.2))
            / 3
        )

    def posed(self, at: Array) -> Array:
        x, y = at[..., 0], at[..., 1]
        roundness = np.clip(1 - x**2, 0, 1) * np.clip(y + 0.2, 0, 1)
        across = x * (1 - 0.3 * self.turn**2) + 0.28 * self.turn * roundness
        swayed = across + self.sway * (1 - np.cos(np.clip(y, 0, 4.5)))
        return points(swayed, y + self.tilt * x * np.cos(np.clip(y, 0, 3)))

    def framed(self, at: Array) -> Array:
        return np.asarray(at @ rotation(self.lean) * self.unit + self.origin)

    def pixels(self, at: Array) -> Array:
        return self.framed(self.posed(at))


def random_body(rng: Generator) -> Body:
    unit = (
        rng.uniform(24, 66) if rng.random() < 0.15 else float(np.clip(rng.normal(45, 6.5), 32, 64))
    )
    neck_height = unit * rng.normal(1.45, 0.17) + rng.normal(2, 3) + 2 * max(36 - unit, 0)
    girth = rng.exponential(0.055)
    half_widths = np.array([0.93, 0.78, 0.68, 0.86, 0.9, 0.7]) + rng.normal(0, 0.03, 6)
    tucked_in, hanging = rng.normal([2.35, 3.15], [0.24, 0.36])
    return Body(
        origin=np.array([WIDTH / 2 + rng.normal(0, 11), neck_height]),
        unit=unit,
        lean=rng.normal(0, 0.055),
        turn=float(np.clip(rng.normal(0, 0.45), -1, 1)),
        sway=rng.normal(0, 0.07),
        tilt=rng.normal(0, 0.06),
        half_widths=half_widths + girth * np.array([0, 1, 1.8, 1.4, 1.2, 1]),
        hem=float(np.clip(tucked_in if rng.random() < 0.33 else hanging, 1.85, 4.2)),
    )


def random_arms(rng: Generator, body: Body) -> list[Arm]:
    names, chances = list(_ARM_POSES), [pose[0] for pose in _ARM_POSES.values()]
    poses = rng.choice(names, 2, p=chances)
    if rng.random() < 0.35:
        poses[1] = poses[0]
    thickness = rng.uniform(0.85, 1.1) + max(body.half_widths[2] - 0.7, 0)
    arms = []
    for side, pose in zip((-1, 1), poses, strict=True):
        angles = np.array([rng.uniform(*limits) for limits in _ARM_POSES[pose][1:]])
        far = side * body.turn
        shoulder = body.posed(points(side * (0.78 - 0.08 * max(far, 0)), 0.5))
        joints = bend_arm(shoulder, side, angles, rng.uniform([0.84, 0.76], 1.04))
        in_front = pose in ("crossing", "to face") or far + rng.normal(0, 0.4) < 0.15
        arms.append(Arm(side, joints, thickness, in_front))
    return arms

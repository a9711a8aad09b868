"""Synthetic shapes for the classification demo."""

import numpy as np

from ..shapes import Shapes

CLASS_NAMES = ["sphere", "box", "cylinder", "cone", "torus", "saddle"]


def generate_shapes(shape_count: int, point_count: int, seed: int) -> Shapes:
    """Return `shape_count` randomly scaled, noisy shapes of `point_count` points, cycling through CLASS_NAMES."""
    generator = np.random.default_rng(seed)
    category = np.arange(shape_count) % len(CLASS_NAMES)
    clouds = np.stack([_sample_surface(CLASS_NAMES[class_index], point_count, generator) for class_index in category])
    clouds = clouds * generator.uniform(0.7, 1.3, (shape_count, 1, 3)) + generator.normal(0, 0.02, clouds.shape)
    return Shapes(clouds.astype(np.float32), category, CLASS_NAMES)


def _sample_surface(name: str, point_count: int, generator: np.random.Generator) -> np.ndarray:
    angle, parameter = generator.uniform(0, 2 * np.pi, point_count), generator.uniform(-1, 1, point_count)
    radius, z = {
        "sphere": (np.sqrt(1 - parameter**2), parameter),
        "box": (np.sqrt(1 - parameter**2), parameter),
        "cylinder": (1, parameter),
        "cone": (np.sqrt(abs(parameter)), 1 - 2 * np.sqrt(abs(parameter))),
        "torus": (1 + 0.4 * np.cos(np.pi * parameter), 0.4 * np.sin(np.pi * parameter)),
        "saddle": (np.sqrt(abs(parameter)), 0.6 * abs(parameter) * np.cos(2 * angle)),
    }[name]
    surface = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), z])
    return surface / np.abs(surface).max(1, keepdims=True) if name == "box" else surface

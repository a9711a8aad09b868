"""Synthetic street scenes for the segmentation demo."""

import functools

import numpy as np

from ..scenes import Dataset, Scene

CLASS_NAMES = ["ground", "building", "car", "crown", "trunk", "pole", "fence"]
POINTS_PER_SQUARE_METRE = 30
PLOTS_PER_SIDE, PLOT_SIZE = 4, 5.0  # a scene is a square grid of plots, with one object on each


def generate_dataset() -> Dataset:
    """Return a data set of 24 training and 6 validation street scenes."""
    train, val = (
        [functools.partial(generate_street_scene, seed) for seed in seeds] for seeds in (range(24), range(100, 106))
    )
    codes = list(range(len(CLASS_NAMES)))
    return Dataset("generated scenes, not real data", train, val, CLASS_NAMES, codes, ("height", "constant"), 0.25)


def generate_street_scene(seed: int) -> Scene:
    """Return a labelled 20 m x 20 m scene, determined by `seed`. Its labels index CLASS_NAMES."""
    generator = np.random.default_rng(seed)
    side_length = PLOTS_PER_SIDE * PLOT_SIZE
    ground_point_count = int(side_length**2 * POINTS_PER_SQUARE_METRE)
    parts = [("ground", generator.uniform(0, 1, (ground_point_count, 3)) * (side_length, side_length, 0))]
    for plot_index in np.ndindex(PLOTS_PER_SIDE, PLOTS_PER_SIDE):
        centre = np.append((np.array(plot_index) + generator.uniform(0.35, 0.65, 2)) * PLOT_SIZE, 0)
        rotation = make_z_rotation(generator.uniform(0, np.pi))
        parts += [(name, points @ rotation + centre) for name, points in _generate_object(generator)]
    coord = np.concatenate([points for _, points in parts])
    segment = np.concatenate([np.full(len(points), CLASS_NAMES.index(name)) for name, points in parts])
    return Scene(f"generated {seed}", coord + generator.normal(0, 0.04, coord.shape), segment)


def make_z_rotation(angle: float) -> np.ndarray:
    """Return the [3, 3] matrix R for which `coord @ R` rotates anticlockwise about z by `angle` radians."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def _generate_object(generator: np.random.Generator) -> list[tuple[str, np.ndarray]]:
    """Return the class name and [N, 3] points of each part of a random object at the origin."""

    def sample_size(low: tuple[float, ...], high: tuple[float, ...]) -> np.ndarray:
        return generator.uniform(low, high)

    match generator.choice(["building", "car", "tree", "bush", "pole", "fence"]):
        case "building":
            return [("building", _sample_box(generator, sample_size((2, 2, 1.8), (4, 4, 5))))]
        case "car":
            body_size = sample_size((3, 1.5, 0.6), (4.2, 1.9, 1.1))
            cabin = _sample_box(generator, body_size * (0.5, 0.9, 0.7)) + np.array([0, 0, body_size[2]])
            return [("car", np.concatenate([_sample_box(generator, body_size), cabin]) + np.array([0, 0, 0.2]))]
        case "tree":
            trunk_size = sample_size((0.2, 0.2, 1.5), (0.5, 0.5, 3.5))
            crown_radii = sample_size((1, 1, 0.8), (2, 2, 1.8))
            return [
                ("trunk", _sample_box(generator, trunk_size)),
                ("crown", _sample_ellipsoid(generator, crown_radii) + np.array([0, 0, trunk_size[2]])),
            ]
        case "bush":
            return [("crown", _sample_ellipsoid(generator, sample_size((0.7, 0.7, 0.5), (2, 1.2, 0.9))))]
        case "pole":
            return [("pole", _sample_box(generator, sample_size((0.15, 0.15, 2.5), (0.4, 0.4, 6))))]
        case _:
            return [("fence", _sample_box(generator, sample_size((3, 0.05, 1), (5, 0.1, 2.5))))]


def _sample_box(generator: np.random.Generator, size: np.ndarray) -> np.ndarray:
    """Sample [N, 3] points on the sides and top of a box whose base is centred on the origin."""
    areas = size.prod() / size * (2, 2, 1)
    point_count = int(areas.sum() * POINTS_PER_SQUARE_METRE) + 1
    points = generator.uniform(0, 1, (point_count, 3))
    axis = generator.choice(3, point_count, p=areas / areas.sum())
    points[np.arange(point_count), axis] = np.where(axis == 2, 1, generator.integers(2, size=point_count))
    return (points - (0.5, 0.5, 0)) * size


def _sample_ellipsoid(generator: np.random.Generator, radii: np.ndarray) -> np.ndarray:
    """Sample [N, 3] points near the surface of an ellipsoid whose bottom is near the origin."""
    directions = generator.normal(size=(int(4 * np.pi * radii.mean() ** 2 * POINTS_PER_SQUARE_METRE), 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return (directions * generator.uniform(0.8, 1, (len(directions), 1)) + (0, 0, 0.9)) * radii

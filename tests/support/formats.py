"""Paths and assertions for the released files in tests/formats."""

import numpy as np

from retrofpn_plugin import Predictor

from .data import ROOT

FORMAT_1, FORMAT_2, FORMAT_3 = (ROOT / f"tests/formats/{number}" for number in (1, 2, 3))


def assert_predicts_as_released(run_directory, name, format_directory=FORMAT_1):
    """`name` is the prefix of the expected arrays in the predictions.npz of `format_directory`."""
    with np.load(format_directory / "predictions.npz") as saved:
        predictor = Predictor(run_directory)
        labels, confidence = predictor(saved["coord"], color=saved["color"], strength=saved["strength"])
        assert np.array_equal(labels, saved[f"{name}_labels"])
        np.testing.assert_allclose(confidence, saved[f"{name}_confidence"], atol=2e-3)

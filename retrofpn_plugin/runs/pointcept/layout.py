"""Paths in a Pointcept run directory. `host.metrics_events` names the metrics file."""

from pathlib import PurePath

# Written by Pointcept.
CONFIG_FILE = "config.py"
TRAIN_LOG_FILE = "train.log"
TEST_LOG_FILE = "test.log"  # by tools/test.py only
LAST_CHECKPOINT_FILE = PurePath("model", "model_last.pth")
BEST_CHECKPOINT_FILE = PurePath("model", "model_best.pth")
PREDICTIONS_DIRECTORY = "result"

# Written by `retrofpn compare`.
SETTINGS_FILE = "settings.py"  # the resolved config, before training starts
LAUNCH_CONFIG_FILE = "launch.py"  # adds save_path and the resume options to SETTINGS_FILE
CONSOLE_LOG_FILE = "console.log"
FINISHED_FILE = "finished"  # empty, after the trainer succeeds
LOCK_FILE = ".training.lock"

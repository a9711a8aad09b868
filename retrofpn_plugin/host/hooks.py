"""The hooks that this package adds to Pointcept's HOOKS. Importing this module also extends the stock hooks."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pointcept.engines.hooks import HookBase, PreciseEvaluator, SemSegEvaluator
from pointcept.engines.hooks.builder import HOOKS
from pointcept.utils import comm

from ..utils.memory import get_peak_memory
from . import metrics_events as events
from .evaluation_observers import ConfusionObserver
from .safeguards import install_safeguards
from .seeding import build_seeded_loader, derive_seed, seed_cpu_generators

install_safeguards()


@HOOKS.register_module(force=True)
class EpochSeeder(HookBase):
    """Derives all random numbers from the seed, rank and epoch, so that a resumed run equals an uninterrupted one.

    That covers the order of the scenes, their augmentation, dropout, validation and the final test. List it first.
    """

    _TRAINING_DATA, _VALIDATION_DATA, _MODEL = range(3)  # independent random streams

    def before_train(self) -> None:
        trainer = self.trainer

        def rebuild_loader(loader: torch.utils.data.DataLoader, index: int) -> torch.utils.data.DataLoader:
            return build_seeded_loader(loader, [self._derive_seed(self._TRAINING_DATA, index)], lambda: trainer.epoch)

        if loaders := getattr(trainer.train_loader, "dataloaders", None):  # MultiDatasetDataloader
            loaders[:] = [rebuild_loader(loader, index) for index, loader in enumerate(loaders)]
        else:
            trainer.train_loader = rebuild_loader(trainer.train_loader, 0)

    def before_epoch(self) -> None:
        self._seed_model(self.trainer.epoch)
        if self.trainer.val_loader is not None:  # its workers restart for each pass, with seeds from this generator
            seed = self._derive_seed(self._VALIDATION_DATA, self.trainer.epoch)
            self.trainer.val_loader.generator = torch.Generator().manual_seed(seed)

    def after_train(self) -> None:
        self._seed_model(self.trainer.max_epoch)

    def _seed_model(self, epoch: int) -> None:
        seed = self._derive_seed(self._MODEL, epoch)
        seed_cpu_generators(seed)
        torch.cuda.manual_seed_all(seed)

    def _derive_seed(self, stream: int, index: int) -> int:
        return derive_seed(self.trainer.cfg.seed, comm.get_rank(), stream, index)


@HOOKS.register_module(force=True)
class PeakMemoryLogger(HookBase):
    """Logs the first epoch's peak memory for `retrofpn report`. List it before the evaluator, to exclude validation."""

    def after_epoch(self) -> None:
        if self.trainer.epoch == self.trainer.start_epoch:
            self.trainer.logger.info(f"Peak memory: {get_peak_memory()} bytes")


@HOOKS.register_module(name=events.RECORDER_HOOK, force=True)
class MetricsRecorder(HookBase):
    """Writes losses, costs and confusion matrices to `metrics.jsonl` in `save_path`, from rank 0.

    List it directly after `IterationTimer`, so that both measure the same interval. It records the scores of
    `SemSegEvaluator`, and of `PreciseEvaluator` with `SemSegTester`. A report reads any others from the log.
    """

    def before_train(self) -> None:
        from pointcept.engines.test import TESTERS, SemSegTester

        cfg = self.trainer.cfg
        self._path = Path(cfg.save_path, events.METRICS_FILE)
        if comm.is_main_process():
            events.prepare_metrics_file(self._path, cfg.resume)
        parameter_count = sum(tensor.numel() for tensor in self.trainer.model.parameters() if tensor.requires_grad)
        weight = str(cfg.weight) if cfg.weight and Path(cfg.weight).is_file() else None
        self._append_event(events.StartEvent(events.FORMAT_VERSION, cfg.seed, weight, parameter_count))

        # Wrapping the evaluator records each score before `CheckpointSaver` runs, whatever this hook's position.
        # A kill therefore cannot leave a checkpoint whose validation is missing from the file.
        has_stock_tester = getattr(TESTERS.get(cfg.test.type), "test", None) is SemSegTester.test
        for hook in self.trainer.hooks:
            if getattr(type(hook), "eval", None) is SemSegEvaluator.eval:
                hook.eval = functools.partial(self._record_validation, hook.eval)
            elif type(hook) is PreciseEvaluator and has_stock_tester:
                hook.after_train = functools.partial(self._record_test, hook.after_train, hook.test_last)

    def before_step(self) -> None:
        self._step_start_time = time.perf_counter()

    def after_step(self) -> None:
        if not comm.is_main_process():
            return
        seconds, trainer = time.perf_counter() - self._step_start_time, self.trainer
        iteration, steps_per_epoch = trainer.comm_info["iter"] + 1, len(trainer.train_loader)
        step = events.StepEvent(
            number=trainer.epoch * steps_per_epoch + iteration,
            total=trainer.max_epoch * steps_per_epoch,
            epoch=trainer.epoch + 1,
            seconds=seconds,
            losses={name: loss.item() for name, loss in trainer.comm_info["model_output_dict"].items()},
        )
        self._append_event(step)
        ends_first_epoch = trainer.epoch == trainer.start_epoch and iteration == steps_per_epoch
        if ends_first_epoch and (peak_bytes := get_peak_memory()) is not None:
            self._append_event(events.MemoryEvent(peak_bytes))

    def _record_validation(self, run_validation: Callable[[], None]) -> None:
        observer = ConfusionObserver()
        with observer.observe_validation():
            run_validation()
        if confusion := observer.gather_confusion():
            self._append_event(events.ValidationEvent(confusion))

    def _record_test(self, run_test: Callable[[], None], is_last_checkpoint: bool) -> None:
        self._append_event(events.TestStartEvent())
        # The tester reuses any predictions that it finds, and they may come from another checkpoint.
        has_cached_predictions = any(self._path.parent.glob("result/*_pred.npy"))
        observer = ConfusionObserver()
        with observer.observe_test():
            run_test()
        confusion = observer.gather_confusion()
        if confusion and not has_cached_predictions:
            scene_seconds = observer.compute_median_scene_seconds()
            self._append_event(events.TestResultEvent(bool(is_last_checkpoint), confusion, scene_seconds))

    def _append_event(self, event: events.Event) -> None:
        if comm.is_main_process():
            events.append_event(self._path, event)

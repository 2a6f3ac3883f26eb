"""The one training loop, for every model, task, strategy and number of workers."""

import math
import time
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from dytag_dist.errors import DataError
from dytag_dist.graph.hashing import keyed_integers
from dytag_dist.training.checkpoints import Checkpoint, Checkpoints
from dytag_dist.training.course import Course
from dytag_dist.training.evaluation import Evaluator
from dytag_dist.training.feed import Feed, Inputs
from dytag_dist.training.hardware import autocast, seed_dropout, uses_bf16
from dytag_dist.training.logs import RunLog
from dytag_dist.training.objective import objective
from dytag_dist.training.pacing import Pacer
from dytag_dist.training.progress import Progress
from dytag_dist.training.readings import readings_for
from dytag_dist.training.run_folder import RunFolder
from dytag_dist.training.saving import Saver
from dytag_dist.training.strategies import build_strategy, trainable
from dytag_dist.training.warm_start import load_origin
from dytag_dist.training.workspace import Workspace

_WARM_UP_FACTOR = 5  # memory for a sampled validation is replayed over this many times its events


class Trainer:
    """A checkpoint precedes every validation. So the best weights are always a checkpoint's, and a run that
    is stopped while it validates only repeats that."""

    def __init__(
        self,
        workspace: Workspace,
        run: RunFolder,
        pacer: Pacer,
        resumed: Checkpoint | None,
        start: Mapping[str, Tensor] | None = None,  # weights that replace some of the initial ones
    ) -> None:
        self.workspace, self.config, self.world, self.pacer = (
            workspace,
            workspace.config,
            workspace.world,
            pacer,
        )
        self.course, self.group = Course(workspace), self.world.split(self.config.train.groups)
        self.readings = readings_for(workspace, self.course, pacer)
        self.progress = resumed.progress if resumed else Progress()
        self.saver = Saver(workspace, Checkpoints(run.checkpoints), self.course.group)
        self.log = RunLog(run, self.progress, self.world, self.saver.later)
        self.memory = workspace.new_memory(self.group)
        model = workspace.new_model().train()
        self.has_weights = bool(trainable(model))
        self.patience = self.config.train.patience if self.has_weights else 1  # validations would only repeat
        if resumed:
            model.load_state_dict(resumed.weights())
        elif start:
            model.load_state_dict({**model.state_dict(), **start})
        elif self.config.train.init_from:
            load_origin(model, workspace.shape, self.config.train.init_from)
        if resumed and self.memory:
            resumed.restore(self.memory, self.course.group)
            self.saver.continue_from(resumed, self.memory)
        self.strategy = build_strategy(
            self.config, model, self.world, resumed.optimizer_state() if resumed else {}
        )

    def fit(self) -> int:
        """Returns the step of the best weights."""
        self._set_checkpoint_alarm()
        with self.saver:
            if self.progress.step:
                self._after_checkpoint()
            while not self._finished():
                self._train_epoch()
            self._validate_last_weights()
        return self.progress.best_step or self.progress.step

    def _train_epoch(self) -> None:
        workspace, progress, epoch = self.workspace, self.progress, self.progress.epoch
        candidates = partial(workspace.task.training_candidates, epoch=epoch)
        feed = Feed(workspace, workspace.train_stream, self.group, candidates, epoch, readings=self.readings)
        in_bf16 = self.has_weights and uses_bf16(self.config.train.precision, self.world.device)
        progress.precisions = sorted({*progress.precisions, "bf16" if in_bf16 else "fp32"})
        started = time.perf_counter()
        for inputs in feed.over(self.course.batches(epoch, progress.epoch_step)):
            self.log.step(self.step(inputs))
            self.pacer.advance(
                f"epoch {epoch + 1}",
                progress.epoch_step,
                self.course.steps,
                f"loss {self.log.recent_loss:.4f}",
            )
            self.saver.check()
            progress.seconds += time.perf_counter() - started
            if self._checkpoint_is_due():
                self._checkpoint()
                self._after_checkpoint()
                if self._finished():
                    return
            started = time.perf_counter()

    def step(self, inputs: Inputs) -> dict[str, Tensor]:
        progress, world, train = self.progress, self.world, self.config.train
        events = int(self.course.events[progress.epoch_step])
        progress.step, progress.epoch_step, progress.events = (
            progress.step + 1,
            progress.epoch_step + 1,
            progress.events + events,
        )
        rank = 0 if self.workspace.model.worker_invariant else world.rank  # keyed dropout needs one seed
        seed_dropout(int(keyed_integers(train.seed, progress.step, rank)), world.device)
        with autocast(train.precision, world.device):
            output = inputs.run(self.strategy.forward, self.memory)
        loss, terms = objective(self.workspace.model, self.workspace.task, inputs, output, events, world)
        return terms | {"grad_norm": world.once(self.strategy.step(loss, self._learning_rate()))}

    def _learning_rate(self) -> float:
        train = self.config.train
        assert train.lr is not None
        batch_size = train.batch_size * train.groups
        warmed = min(1, self.progress.step / (train.warmup_steps or 1))
        return train.lr * math.sqrt(batch_size / (train.lr_batch_size or batch_size)) * warmed

    def _finished(self) -> bool:
        train, progress = self.config.train, self.progress
        out_of_steps = progress.step >= (train.max_steps or math.inf)
        return (
            out_of_steps or progress.epoch >= train.epochs or progress.validations_since_best >= self.patience
        )

    def _epoch_has_ended(self) -> bool:
        return self.progress.epoch_step == self.course.steps

    def _validation_is_due(self) -> bool:
        every = self.config.eval.every_steps
        return self.config.eval.enabled and (
            self.progress.step % every == 0 if every else self._epoch_has_ended()
        )

    def _checkpoint_is_due(self) -> bool:
        every = self.config.train.checkpoint_steps
        asked = (
            self.pacer.must_stop
            or self.pacer.checkpoint_is_due
            or bool(every and self.progress.step % every == 0)
        )
        return asked or self._epoch_has_ended() or self._validation_is_due() or self._finished()

    def _checkpoint(self) -> None:
        started = time.perf_counter()
        self.log.write()
        self.saver.save(self.strategy, self.memory, self.progress)
        self.progress.seconds += time.perf_counter() - started
        self._set_checkpoint_alarm()
        self.pacer.stop_if_asked()

    def _set_checkpoint_alarm(self) -> None:
        self.pacer.checkpoint_at = time.monotonic() + 60 * self.config.train.checkpoint_minutes

    def _after_checkpoint(self) -> None:
        if self._validation_is_due():
            self._validate()
        if self._epoch_has_ended():
            self.progress.epoch, self.progress.epoch_step = self.progress.epoch + 1, 0
            if self.course.starts_over(self.progress.epoch):
                self.saver.forget_records()
                self.memory = None  # the old tables go before the new ones come
                self.memory = self.workspace.new_memory(self.group)

    def _validate_last_weights(self) -> None:
        """A run that ends between validations still lets its last weights compete."""
        validations = self.progress.validations
        if validations and validations[-1]["step"] < self.progress.step:
            self._validate()

    def _validate(self) -> None:
        workspace, progress, settings = self.workspace, self.progress, self.config.eval
        workspace.model.load_state_dict(self.strategy.weights())
        evaluator = Evaluator(workspace, self.pacer)
        if self._epoch_has_ended() and self.group is self.world:
            memory = self.memory  # about to be reset, so validation may write to it
        else:
            history = workspace.splits.periods["train"].stop
            memory = evaluator.replay(max(0, history - _WARM_UP_FACTOR * (settings.max_events or history)))
        metrics = evaluator.measure("validation", memory, settings.max_events, selecting=True)
        part, _, measure = str(settings.metric).partition(".")
        if measure not in metrics[part]:
            lack = f"no {part} events"
            if metrics[part].get("ranked_events", metrics[part]["events"]):
                lack = f"only one class among the {part} events"
            raise DataError(f"eval.metric is {settings.metric}, but validation has {lack} to measure it on")
        epoch = progress.epoch + progress.epoch_step / self.course.steps
        entry = {"step": progress.step, "epoch": epoch, "value": metrics[part][measure], "metrics": metrics}
        progress.validations.append(entry)
        best = next(each for each in progress.validations if each["step"] == progress.best_step)
        entry["counts"] = not workspace.task.has_yet_to_learn(metrics[part], best["metrics"][part])
        self.log.validation(entry)
        self.pacer.tell(
            {
                "kind": "validation",
                "metric": settings.metric,
                "best": progress.best_step == progress.step,
                **entry,
            }
        )

"""A slow, direct PyTorch implementation of the language's rules and the paper's Algorithm 2, as a test oracle.

It takes the initial weights, the features and the row order from the engine, and nothing else. The nets of each stage
must be connected.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

REGRESSION_LOSSES = {"mse": nn.MSELoss, "mae": nn.L1Loss, "huber": nn.HuberLoss}


class ReferenceNet(nn.Module):
    def __init__(self, hidden, out, bias):
        super().__init__()
        self.hidden = hidden
        self.out = out
        self.bias = bias


class ReferenceModel:
    """One replica of `study`, starting from the engine's weights as they are `after` a stage."""

    def __init__(self, study, replica_index=0, after="start"):
        self.study = study
        self.replica_index = replica_index
        self.plan = study.plan
        self.replica = study.replicas[replica_index]
        names = [name for name in self.plan.nodes if name not in self.plan.inputs]
        self.nets = nn.ModuleDict(
            {name: ReferenceNet(*study.build_torch_layers(name, after, replica_index)) for name in names}
        )
        self.features = {name: torch.tensor(study.get_features(name, replica_index)).double() for name in names}
        self.targets = {task: self._build_targets(label) for task, label in study.labels.items()}
        self.references = {}  # the reference loss of each constrained task
        self.frozen_nets = set()
        self.out_of_fold_feeds = {}  # set by the test
        self.cascade_count = 0  # how often reverting one task made another violate its constraint
        self.curves = {}  # validation losses by stage, task and epoch
        self.best_epochs = {}  # by stage
        self.gate_losses = {}  # by task and step
        self.epoch_predictions = {}  # by task and epoch

    def _build_targets(self, label):
        values = label.values
        if not label.classes:
            train_values = values[self.replica.train]
            values = ((values - np.nanmean(train_values, 0)) / np.nanstd(train_values, 0)).astype(np.float32)
        return torch.tensor(values).double()

    def forward(self, rows, training=False):
        """Return each task's logits or values for `rows`, with shape (row, column, class)."""
        hidden = {}
        outputs = {}
        for name, net in self.nets.items():
            feeds = [feed for feed in self.plan.nodes[name].feeds if feed.node in self.nets]
            feed_values = [self._compute_feed(feed, hidden, outputs, rows, training and net.training) for feed in feeds]
            hidden[name] = net.hidden(torch.cat([self.features[name][rows], *feed_values], 1))
            if name in self.targets:
                column_count = self.targets[name].shape[1]
                scores = net.out(hidden[name]).view(len(rows), column_count, -1)
                outputs[name] = scores + net.bias.view(column_count, -1)
        return outputs

    def _apply_link(self, task, output):
        class_count = len(self.study.labels[task].classes)
        if class_count > 2:
            return output.softmax(2)
        return output.sigmoid() if class_count else output

    def _encode_labels(self, task, values):
        class_count = len(self.study.labels[task].classes)
        if class_count > 2:
            return functional.one_hot(values.long(), class_count).double()
        return values[..., None].double()

    def _compute_feed(self, feed, hidden, outputs, rows, training):
        task = feed.node
        if feed.kind in ("features", "hidden"):
            return hidden[task]
        values = self._apply_link(task, outputs[task])
        if feed.kind == "detach":
            values = values.detach()
        if feed.kind == "hard" and self.study.labels[task].classes:
            predicted_classes = values.argmax(2) if values.shape[2] > 1 else values[..., 0] > 0.5
            values = self._encode_labels(task, predicted_classes) + (values - values.detach())
        if feed.kind == "truth" and training:
            targets = self.targets[task][rows]
            values = torch.where(targets.isnan()[..., None], values, self._encode_labels(task, targets.nan_to_num()))
        if feed.kind == "oof" and training:
            return torch.tensor(self.out_of_fold_feeds[task][rows])
        return values.flatten(1)

    def _compute_row_losses(self, task, output, targets):
        """Return the loss of each row for one label column. `output` has shape (row, 1, class)."""
        class_count = len(self.study.labels[task].classes)
        kind = self.plan.tasks[task].options.loss
        if kind == "auto":
            kind = "cross_entropy" if class_count else "mse"
        if kind in REGRESSION_LOSSES:
            criterion = REGRESSION_LOSSES[kind](reduction="none")
            return criterion(self._apply_link(task, output), self._encode_labels(task, targets[:, None])).mean((1, 2))
        logits = output[:, 0] if class_count > 2 else functional.pad(output[:, 0], (1, 0))
        losses = functional.cross_entropy(logits, targets.long(), reduction="none")
        if kind == "focal":
            return (1 - torch.exp(-losses)) ** 2 * losses
        if kind == "ordinal" and class_count > 2:
            for cut in range(1, class_count):
                tail_probability = logits.softmax(1)[:, cut:].sum(1)
                is_in_tail = (targets >= cut).double()
                losses = losses + functional.binary_cross_entropy(tail_probability, is_in_tail, reduction="none")
            return losses / 2
        return losses

    def compute_loss(self, task, outputs, rows):
        column_losses = []
        for column, column_targets in enumerate(self.targets[task].T):
            is_labeled = ~column_targets[rows].isnan()
            targets = column_targets[rows][is_labeled]
            losses = self._compute_row_losses(task, outputs[task][is_labeled][:, [column]], targets)
            weights = torch.ones_like(losses)
            if self.plan.tasks[task].options.balance == "weights":
                train_targets = column_targets[self.replica.train]
                class_counts = torch.bincount(train_targets[~train_targets.isnan()].long())
                weights = 1 / class_counts.double()[targets.long()]
            column_losses.append((losses * weights).sum() / (weights.sum() if is_labeled.any() else 1))
        return torch.stack(column_losses).mean()

    @torch.no_grad()
    def evaluate_loss(self, task, rows):
        self.nets.eval()
        return self.compute_loss(task, self.forward(rows), rows).item()

    @torch.no_grad()
    def predict(self, task):
        self.nets.eval()
        return self._apply_link(task, self.forward(self.study.all_rows)[task]).flatten(1).numpy()

    def _find_upstream_nets(self, names, excluded_feed_kinds=()):
        upstream = set(names)
        for name in reversed(self.nets.keys()):
            if name in upstream:
                upstream |= {feed.node for feed in self.plan.nodes[name].feeds if feed.kind not in excluded_feed_kinds}
        return upstream & set(self.nets)

    def _evaluate_gate_loss(self, task):
        return self.evaluate_loss(task, getattr(self.replica, self.plan.tasks[task].options.gate_on))

    def train(self):
        trained_tasks = set()
        for stage in self.plan.stages:
            self._train_stage(stage)
            for task in set(stage.tasks) - trained_tasks:
                options = self.plan.tasks[task].options
                if options.frozen:
                    self.frozen_nets |= self._find_upstream_nets([task])
                elif math.isfinite(options.epsilon or math.inf):
                    self.references[task] = self._evaluate_gate_loss(task)
            trained_tasks |= set(stage.tasks)
        return self

    def _train_stage(self, stage):
        options = stage.options
        tasks = [task for task in stage.tasks if task not in self.frozen_nets]
        weights = {task: self.plan.tasks[task].options.weight or 1 for task in tasks}
        monitored = [task for task in tasks if task in self.plan.goals] or tasks
        trained_nets = self._find_upstream_nets(tasks, ("detach", "oof")) - self.frozen_nets
        epochs = self.study.sample_batches(monitored[0], stage.name, self.replica_index)
        parameters = [parameter for name in trained_nets for parameter in self.nets[name].parameters()]
        optimizer = _create_optimizer(options.optimizer, parameters)
        scheduler = _create_scheduler(options, optimizer, len(epochs[0]))
        curves = self.curves[stage.name] = {task: [] for task in tasks}
        best_score = math.inf
        is_running = True  # until the monitored tasks stop early
        # These tasks may continue alone once the monitored tasks have stopped.
        improving = {task for task in tasks if [task] != monitored and self.plan.tasks[task].options.epsilon is None}
        for epoch, batches in enumerate([[], *epochs]):
            active_weights = {task: weights[task] if is_running or task in improving else 0 for task in tasks}
            for rows in batches:
                self._train_step(rows, trained_nets, active_weights, optimizer)
                scheduler.step()
            for task in tasks:
                curves[task].append(self.evaluate_loss(task, self.replica.validation))
                self.epoch_predictions.setdefault(task, []).append(self.predict(task))
            score = sum(weights[task] * curves[task][-1] for task in monitored)
            if is_running and score < best_score:
                best_score = score
                best_state = self._copy_state()
                best_references = dict(self.references)
                self.best_epochs[stage.name] = epoch
            best_epoch = self.best_epochs[stage.name]
            is_running = is_running and epoch - best_epoch < options.patience
            improving = {task for task in improving if epoch - np.argmin(curves[task]) < options.patience}
            if not is_running:
                improving = {task for task in improving if self._has_clear_gain(task, curves[task], best_epoch)}
                if not improving:
                    break
        self.nets.load_state_dict(best_state)
        self.references = best_references

    def _has_clear_gain(self, task, curve, best_epoch):
        """Return whether the minimum of `curve` is far enough below its value at `best_epoch` to train on."""
        row_count = int((~self.targets[task][self.replica.validation].isnan()).any(1).sum())
        return curve[best_epoch] - min(curve) > max(0.02, 0.5 / row_count**0.5) * curve[0]

    def _train_step(self, rows, trained_nets, task_weights, optimizer):
        previous_state = self._copy_state() if self.references else {}
        for name, net in self.nets.items():
            net.train(name in trained_nets)
        outputs = self.forward(rows, training=True)
        optimizer.zero_grad()
        total = sum(weight * self.compute_loss(task, outputs, rows) for task, weight in task_weights.items())
        (total / sum(task_weights.values())).backward()
        optimizer.step()
        self._enforce_constraints(previous_state)

    def _copy_state(self):
        return {name: tensor.clone() for name, tensor in self.nets.state_dict().items()}

    def _enforce_constraints(self, previous_state):
        """Revert the nets upstream of each violated constraint to `previous_state`, then update the references."""
        options = {task: self.plan.tasks[task].options for task in self.references}
        failed = set()
        while True:
            losses = {task: self._evaluate_gate_loss(task) for task in options}
            failing = {task for task in options if not losses[task] <= options[task].epsilon * self.references[task]}
            if failing <= failed:
                break
            if failed:
                self.cascade_count += 1
            failed |= failing
            reverted = self._find_upstream_nets(failed)
            state = {key: tensor for key, tensor in previous_state.items() if key.split(".")[0] in reverted}
            self.nets.load_state_dict(state, strict=False)
        for task, loss in losses.items():
            self.gate_losses.setdefault(task, []).append(loss)
            if options[task].reference == "best":
                self.references[task] = min(loss, self.references[task])
            elif options[task].reference == "previous":
                self.references[task] = loss


def _create_optimizer(options, parameters):
    if options.kind == "sgd":
        return torch.optim.SGD(parameters, options.rate, momentum=options.momentum)
    if options.kind == "adamw":
        return torch.optim.AdamW(parameters, options.rate, (0.9, options.beta2), weight_decay=options.decay)
    return torch.optim.Adam(parameters, options.rate, (0.9, options.beta2))


def _create_scheduler(options, optimizer, steps_per_epoch):
    if options.schedule.kind == "cosine":
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * steps_per_epoch)
    half_life = options.schedule.epochs * steps_per_epoch if options.schedule.kind == "halve" else math.inf
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (1 / half_life))

"""Training of replicas through their phases: each phase once, after its dependencies, in packs."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

import numpy as np
from torch import Tensor

from taskgraph.acceleration.switch import Accelerator, enable_accelerators
from taskgraph.data.randomness import create_rng
from taskgraph.data.replica import Replica
from taskgraph.data.targets import Targets
from taskgraph.encoders.encoder_runner import use_training_device
from taskgraph.features import lazy_matrix
from taskgraph.features.blocks import Block, NumericBlock
from taskgraph.features.preprocessor import Features, Preprocessor
from taskgraph.models.net import Net, Nets, find_upstream_nets
from taskgraph.models.packing import estimate_step_floats, evaluate_signals, split_into_packs
from taskgraph.models.trained_model import TASK_BEST_SUFFIX, Architecture, Member
from taskgraph.models.weight_specs import Arrays
from taskgraph.models.wiring import Signal, Wiring, get_feed_signal
from taskgraph.tables.categories import sort_distinct
from taskgraph.training.checkpoint import Checkpoint, CheckpointStore
from taskgraph.training.fine_tuning import get_row_lengths, resolve_fine_tuning_settings
from taskgraph.training.fit import Fit, FitResult, get_fit_name, get_net_roles
from taskgraph.training.phase_settings import PhaseSettings, resolve_settings
from taskgraph.training.phases import Phase
from taskgraph.training.sampler import Sampler
from taskgraph.training.training_loop import train_pack
from taskgraph.training.unit_sampler import UnitSampler
from taskgraph.training.unit_settings import resolve_unit_settings

OVERRIDDEN_FEED_KINDS = ("truth", "oof", "pick")  # these carry other values in training than in prediction


def collect_dependencies(
    requested: Iterable[tuple[Phase, Replica]], finished: Container[tuple[str, Replica]] = ()
) -> list[tuple[Phase, list[Replica]]]:
    """Return the `requested` phases and their transitive dependencies, each with the replicas to train it for.

    The inner replicas of `oof` feeds are included. Pairs of phase key and replica in `finished` are omitted.
    """
    work: dict[str, tuple[Phase, dict[Replica, None]]] = {}
    pending = list(requested)[::-1]
    while pending:
        phase, replica = pending.pop()
        if (phase.key, replica) in finished:
            continue
        _, replicas = work.setdefault(phase.key, (phase, {}))
        if replica not in replicas:
            replicas[replica] = None
            pending += [(dependency, replica) for dependency in phase.dependencies.values()]
            pending += [(source, inner) for source in phase.out_of_fold_phases for inner in replica.inner_replicas]
    return [(phase, list(replicas)) for phase, replicas in work.values()]


class Trainer:
    """Trains phases on the feature `blocks`, and keeps each result for later phases and for prediction.

    `template` gives the device and dtype. `report_progress` is called with each further fraction of the work that is
    done. Checkpoints are saved to `store`, and training resumes from it.
    """

    def __init__(
        self,
        blocks: Mapping[str, Sequence[Block]],
        template: Tensor,
        report_progress: Callable[[float], None] = lambda fraction: None,
        store: CheckpointStore | None = None,
    ) -> None:
        self.blocks = blocks
        self.template = template
        self.report_progress = report_progress
        self.checkpoint = Checkpoint(store)
        self.results: dict[tuple[str, Replica], FitResult] = {}  # by phase key and replica
        self.preprocessors: dict[Replica, Preprocessor] = {}
        self._phase_depths: dict[str, int] = {"": -1}  # by phase key; "" is `trained_in` of an untrained net
        self._blend_cache: dict[Hashable, Arrays] = {}

    def train(self, requested: Iterable[tuple[Phase, Replica]], work_fraction: float = 1) -> None:
        """Train the `requested` phases and their dependencies, except those that an earlier call has trained.

        The progress that this call reports totals `work_fraction`.
        """
        work = collect_dependencies(requested, self.results)
        total_cost = sum(phase.estimated_cost * len(replicas) for phase, replicas in work)

        def report_epochs(fits: Sequence[Fit], epoch_count: float) -> None:
            epoch_cost = sum(fit.phase.estimated_cost / (fit.settings.epochs + 1) for fit in fits)
            self.report_progress(work_fraction * epoch_count * epoch_cost / total_cost)

        work_by_depth = defaultdict(list)
        for phase, replicas in work:
            work_by_depth[phase.depth].append((phase, replicas))
            self._phase_depths[phase.key] = phase.depth
        with use_training_device(self.template):
            for depth in sorted(work_by_depth):
                fits = []
                for phase, replicas in work_by_depth[depth]:
                    if phase.differentiable:
                        fits += self.make_fits(phase, replicas)
                    else:
                        self._fit_without_gradient(phase, replicas, work_fraction * phase.estimated_cost / total_cost)
                self._train_fits(fits, report_epochs)

    def make_fits(self, phase: Phase, replicas: Sequence[Replica]) -> list[Fit]:
        """Create the fit of `phase` for each of `replicas`. The phase's dependencies must have been trained."""
        wiring, given_matrices = self._build_wiring(phase, replicas)
        nets = wiring.nets.values()
        roles = get_net_roles(phase)
        blocks = {block for net in nets for key in net.inputs.inputs for block in self.blocks[key]}
        cell_count = sum(block.element_count for block in blocks if isinstance(block, NumericBlock))
        fits = []
        for replica, given_matrix in zip(replicas, given_matrices, strict=True):
            weights = [self.get_weights(net, replica) for net in nets]
            features = [self.get_features(net, replica) for net in nets]
            targets = {}
            objective_tasks = {}
            for position, (name, net) in enumerate(wiring.nets.items()):
                if net.supervision and (name in phase.objective or name in phase.constraints):
                    targets[position] = replica.get_targets(net.supervision)
                    if name in phase.objective:
                        objective_tasks[position] = targets[position], net.supervision.balance
            sampler = _create_sampler(phase, replica, wiring, objective_tasks, cell_count)
            settings = _configure_batches(phase, sampler, features)
            gates = {
                task: self.results[constraint.last_phase_key, replica].gates[task]
                for task, constraint in phase.constraints.items()
                if constraint.last_phase_key
            }
            fit = Fit(phase, replica, wiring, roles, weights, features, given_matrix, targets, sampler, settings, gates)
            if isinstance(sampler, UnitSampler):
                sampler.steps_per_epoch = fit.steps_per_epoch
            fits.append(fit)
        return fits

    def evaluate(
        self, nets: Nets, replicas: Sequence[Replica], rows: Sequence[np.ndarray], signals: Iterable[Signal]
    ) -> list[dict[Signal, np.ndarray]]:
        """Return the `signals` of `nets` for each of `replicas` on its entry of `rows`, as (row, feature) arrays."""
        upstream = find_upstream_nets(nets, (name for name, _ in signals))
        if not upstream:
            return [{} for _ in replicas]
        weights = [[self.get_weights(net, replica) for net in upstream.values()] for replica in replicas]
        features = [[self.get_features(net, replica) for net in upstream.values()] for replica in replicas]
        return evaluate_signals(Wiring(upstream), weights, features, None, rows, signals, self.template)

    def get_features(self, net: Net, replica: Replica) -> Features:
        """Return the input features of `net` for all rows, fitting the preprocessor of `replica` if necessary."""
        if replica not in self.preprocessors:
            self.preprocessors[replica] = Preprocessor(
                self.blocks, len(replica.dataset.groups), {}, lazy_matrix.MAX_MATERIALIZED_CELLS, replica.dataset.units
            )
        self.preprocessors[replica].fit(net.inputs, replica, net.select, net.supervision)
        return self.preprocessors[replica].transform(net.inputs)

    def get_weights(self, net: Net, replica: Replica, feed_values: np.ndarray | None = None) -> Arrays:
        """Return the weights of `net` from the phase that last trained it, or else initialize them.

        A learner without a gradient is fitted by its initialization, from its features and `feed_values`.
        """
        if net.trained_in:
            return self.results[net.trained_in, replica].weights[net.name]
        return net.initialize_weights(replica, self.get_features(net, replica), feed_values)

    def build_member(self, architecture: Architecture, replica: Replica) -> Member:
        """Collect the weights and fitted states with which `replica` can predict new rows."""
        nets = architecture.nets
        member = Member({}, {}, {})
        for name, net in nets.items():
            if not net.learner.is_blend:
                member.weights[name] = self.get_weights(net, replica)
            self.get_features(net, replica)
            member.features.update(self.preprocessors[replica].get_states(net.inputs))
        for task, output in architecture.outputs.items():
            member.labels[task] = nets[task].fit_label_state(replica)
            primary_net = architecture.get_primary_net(task)
            member.weights.update(self._get_task_best_weights(nets, task, primary_net, replica))
            if primary_net != output.net:
                member.weights[output.net] = self._fit_blend(nets, task, nets[output.net], member, replica)
        return member

    def compute_feed_overrides(self, nets: Nets, signal: Signal, replicas: Sequence[Replica]) -> list[np.ndarray]:
        """Return, for each of `replicas`, what the `truth`, `oof` or `at` feed `signal` carries in training.

        Each array has a row for each table row, and is NaN where the feed carries the ordinary prediction.
        """
        source, kind = signal
        head = nets[source].head
        supervision = nets[source].supervision
        assert head
        assert supervision
        if kind == "oof":
            return self._predict_out_of_fold(nets, source, head.width, replicas)
        units = replicas[0].dataset.units
        label_rows = units.get_first_rows(nets[source].level) if units else slice(None)
        overrides = []
        for replica in replicas:
            targets = replica.get_targets(supervision)
            labels = np.where(targets.weights > 0, targets.values, np.nan)[label_rows]
            overrides.append(labels if kind == "pick" else head.encode_as_feed(labels))
        return overrides

    def _predict_out_of_fold(
        self, nets: Nets, source: str, width: int, replicas: Sequence[Replica]
    ) -> list[np.ndarray]:
        """Predict the net `source` on each replica's training rows, each by the inner replica that held it out."""
        signal = source, "prediction"
        inner_replicas = [inner for replica in replicas for inner in replica.inner_replicas]
        predictions = iter(self.evaluate(nets, inner_replicas, [inner.held_out for inner in inner_replicas], [signal]))
        matrices = []
        for replica in replicas:
            matrix = np.full((len(replica.dataset.groups), width), np.nan)
            for inner in replica.inner_replicas:
                matrix[inner.held_out] = next(predictions)[signal]
            matrices.append(matrix)
        return matrices

    def _train_fits(self, fits: Sequence[Fit], report_epochs: Callable[[Sequence[Fit], float], None]) -> None:
        """Group `fits`, which must not depend on each other, into packs, and train those."""
        for pack in split_into_packs(fits, lambda fit: fit.pack_key, _estimate_fit_floats, self.template):
            # A small output layer alone does not repay the cost of importing numba.
            accelerators = Accelerator.ALL if pack[0].is_narrow else ~Accelerator.NARROW_KERNELS
            with enable_accelerators(accelerators):
                train_pack(pack, self.template, self.checkpoint, report_epochs)
        self.results |= {(fit.phase.key, fit.replica): self.checkpoint.finished[fit.name] for fit in fits}

    def _fit_without_gradient(self, phase: Phase, replicas: Sequence[Replica], fraction_per_replica: float) -> None:
        """Fit the single net of `phase` for each of `replicas`, and report `fraction_per_replica` after each."""
        (name,) = phase.trained_nets
        for replica in replicas:
            fit_name = get_fit_name(phase, replica)
            if fit_name not in self.checkpoint.finished:
                wiring, (given_matrix,) = self._build_wiring(phase, [replica])
                weights = self.get_weights(phase.nets[name], replica, wiring.get_feed_values(name, given_matrix))
                result = FitResult({name: weights}, best_epoch=0, curves={}, gates={}, task_best_weights={}, failure="")
                self.checkpoint.add_result(fit_name, result)
                if self.checkpoint.is_due:
                    self.checkpoint.save()
            self.results[phase.key, replica] = self.checkpoint.finished[fit_name]
            self.report_progress(fraction_per_replica)

    def _build_wiring(self, phase: Phase, replicas: Sequence[Replica]) -> tuple[Wiring, list[np.ndarray]]:
        """Return the wiring of the active nets of `phase`, and its given matrix for each of `replicas`."""
        nets = {name: phase.nets[name] for name in phase.active_nets}
        wiring = Wiring(nets, lambda name, feed: name in phase.trained_nets and feed.kind in OVERRIDDEN_FEED_KINDS)
        supervision = nets[phase.active_nets[0]].supervision
        needed_rows = []
        for replica in replicas:
            rows = sort_distinct(np.r_[replica.train, replica.validation])
            if supervision and not phase.differentiable:  # skip unlabeled rows, which are expensive for an encoder
                rows = rows[replica.get_targets(supervision).is_present[rows]]
            needed_rows.append(rows)
        external_signals = self.evaluate(phase.nets, replicas, needed_rows, wiring.external_signals)
        overrides = {signal: self.compute_feed_overrides(phase.nets, signal, replicas) for signal in wiring.overrides}
        given_matrices = []
        for index, (replica, rows) in enumerate(zip(replicas, needed_rows, strict=True)):
            row_count = len(replica.dataset.groups)
            given_matrices.append(
                wiring.build_given_matrix(
                    row_count,
                    {key: _scatter_rows(values, rows, row_count) for key, values in external_signals[index].items()},
                    {key: by_replica[index] for key, by_replica in overrides.items()},
                )
            )
        return wiring, given_matrices

    def _get_task_best_weights(self, nets: Nets, task: str, primary_net: str, replica: Replica) -> dict[str, Arrays]:
        """Return the weights that `task` kept from its own best epoch, under the names that a `Member` gives them."""
        upstream = find_upstream_nets(nets, [primary_net])
        phase_key = nets[primary_net].trained_in
        if not phase_key:
            return {}
        # They are stale if a later phase changed a net that the task reads.
        if any(self._phase_depths[net.trained_in] > self._phase_depths[phase_key] for net in upstream.values()):
            return {}
        best = self.results[phase_key, replica].task_best_weights.get(task, {})
        return {name + TASK_BEST_SUFFIX + task: best[net.name] for name, net in upstream.items() if net.name in best}

    def _fit_blend(self, nets: Nets, task: str, blend: Net, member: Member, replica: Replica) -> Arrays:
        """Fit the weights of `blend` on the validation rows, with the weights in `member` that `task` predicts with."""
        signals = [get_feed_signal(feed) for feed in blend.feeds]
        upstream = find_upstream_nets(nets, (name for name, _ in signals))
        key = blend, *upstream.values(), replica
        if key not in self._blend_cache:
            rows = replica.validation
            weights = [member.weights.get(name + TASK_BEST_SUFFIX + task, member.weights[name]) for name in upstream]
            features = [self.get_features(net, replica) for net in upstream.values()]
            wiring = Wiring(upstream)
            with use_training_device(self.template):
                (outputs,) = evaluate_signals(wiring, [weights], [features], None, [rows], signals, self.template)
            scores = np.hstack([outputs[signal] for signal in signals])
            feed_values = _scatter_rows(scores, rows, len(replica.dataset.groups))
            self._blend_cache[key] = blend.initialize_weights(replica, self.get_features(blend, replica), feed_values)
        return self._blend_cache[key]


def _create_sampler(
    phase: Phase, replica: Replica, wiring: Wiring, tasks: Mapping[int, tuple[Targets, str]], table_cell_count: int
) -> Sampler:
    """Create the sampler of the training rows of `replica`, which draws whole units if `wiring` joins rows."""
    rng = create_rng(*replica.seed_key, "batches", *phase.monitored_tasks)
    units = replica.dataset.units
    if units and wiring.joins_rows:
        return UnitSampler(replica.train, tasks, rng, units.merge_levels(wiring.levels), phase.reads_words)
    return Sampler(replica.train, tasks, rng, table_cell_count)


def _configure_batches(phase: Phase, sampler: Sampler, features: Sequence[Features]) -> PhaseSettings:
    """Return the settings of `phase` for `sampler`, and make `sampler` batch an encoder's inputs by length."""
    settings = resolve_fine_tuning_settings(resolve_settings(phase, sampler.size), phase, sampler.size)
    if isinstance(sampler, UnitSampler):
        return resolve_unit_settings(settings, phase, sampler)
    lengths = get_row_lengths(phase, features, sampler.rows)
    if lengths is not None:
        sampler.batch_by_length(lengths, settings.batch_size)
    return settings


def _estimate_fit_floats(fit: Fit) -> float:
    """Estimate how many floats one step of `fit` touches."""
    has_sparse_steps = bool(fit.settings.weight_decay_factor) and not fit.phase.constraints  # a gate copies all weights
    return estimate_step_floats(fit.wiring, fit.weights, fit.features, fit.settings.batch_size, has_sparse_steps)


def _scatter_rows(values: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return a matrix of `row_count` rows that holds `values` at `rows`, and zeros elsewhere."""
    matrix = np.zeros((row_count, values.shape[1]), values.dtype)
    matrix[rows] = values
    return matrix

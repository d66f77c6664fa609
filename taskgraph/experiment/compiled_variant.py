"""A variant's data together with its nets, training phases and replica IDs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.encoders.encoder_runner import use_training_device
from taskgraph.experiment.calibration import list_calibrated_tasks
from taskgraph.experiment.shrinkage import list_shrinkable_goals
from taskgraph.features.variant_data import VariantData
from taskgraph.models.blending import add_blends, build_partner_nets
from taskgraph.models.compiler import compile_plan
from taskgraph.models.encoder_nets import build_twin_nets, build_twin_variant
from taskgraph.models.predictor import Predictions, Predictor, Scenario
from taskgraph.models.trained_model import Architecture, Member, TaskOutput
from taskgraph.training.phases import TrainingPlan
from taskgraph.training.trainer import Trainer


class CompiledVariant:
    """Compiles `data` to an `architecture` and to the `phases` that train it.

    `training` has only the phases of the graph in the spec. `phases` also has those of the models that `auto` blends
    with it. A variant with `choose` has one of these objects in `candidates` for each setting.
    """

    def __init__(self, data: VariantData) -> None:
        self.data = data
        self.training = TrainingPlan(data.plan, compile_plan(data))
        self.phases = [phase for _, phase in self.training.phases]

        nets = dict(self.training.nets)
        partners = defaultdict[str, list[str]](list)  # by task, the nets that its own net is blended with
        if twin_data := build_twin_variant(data):
            twin_training = TrainingPlan(twin_data.plan, compile_plan(twin_data))
            self.phases += [phase for _, phase in twin_training.phases]
            twin_nets, twin_names = build_twin_nets(data.plan, nets, twin_training.nets, twin_training.outputs)
            nets |= twin_nets
            partners |= {task: [name] for task, name in twin_names.items()}
        for task, partner_nets in build_partner_nets(data, nets).items():
            for net in partner_nets:
                phase = self.training.make_standalone_phase(net, task)
                self.phases.append(phase)
                nets[net.name] = replace(net, trained_in=phase.key)
                partners[task].append(net.name)
        nets, output_nets = add_blends(data, nets, self.training.outputs, partners)
        outputs = {
            task: TaskOutput(output_nets[task], label.columns, label.classes, data.get_structure(task))
            for task, label in data.labels.items()
        }
        self.architecture = Architecture(nets, outputs)

        grid_shape = len(data.dataset.folds), data.plan.train.seeds, data.member_count
        self.replica_ids = [ReplicaId(*indices) for indices in np.ndindex(grid_shape)]
        self.shrinkable_goals = list_shrinkable_goals(data)
        self.calibrated_tasks = list_calibrated_tasks(data)
        self.candidates = [CompiledVariant(candidate) for candidate in data.candidates]

    @property
    def alternatives(self) -> list[CompiledVariant]:
        """The variants that are actually trained: the candidates, or else this one."""
        return self.candidates or [self]

    @property
    def pools_members(self) -> bool:
        """Whether the members of a seed and fold pool their validation rows, and so must be in one job."""
        return bool(self.candidates or self.shrinkable_goals or self.calibrated_tasks)

    def build_members(self, replicas: Sequence[Replica], trainer: Trainer) -> list[Member]:
        """Collect the trained model of each of `replicas` from `trainer`."""
        return [trainer.build_member(self.architecture, replica) for replica in replicas]

    def predict_validation_rows(
        self, replicas: Sequence[Replica], trainer: Trainer, members: Sequence[Member] = ()
    ) -> list[Predictions]:
        """Predict the goals and the calibrated tasks on the validation rows of each of `replicas`.

        `members` are the replicas' models, which are collected from `trainer` if omitted.
        """
        members = members or self.build_members(replicas, trainer)
        predictor = self.build_predictor(replicas, trainer, members, [replica.validation for replica in replicas])
        tasks = dict.fromkeys([*self.data.plan.goals, *self.calibrated_tasks])
        with use_training_device(trainer.template):  # lets an encoder reuse its cached states for these rows
            return predictor.predict(tasks, [Scenario()])[0]

    def build_predictor(
        self, replicas: Sequence[Replica], trainer: Trainer, members: Sequence[Member], rows: Sequence[np.ndarray]
    ) -> Predictor:
        """Create a predictor that runs each of `members`, the models of `replicas`, on its entry of `rows`."""
        # `with_task_best_nets` adds entries to the weights, which need not be saved.
        members = [replace(member, weights=dict(member.weights)) for member in members]
        preprocessors = [trainer.preprocessors[replica] for replica in replicas]
        return Predictor(self.architecture.with_task_best_nets(members), members, preprocessors, rows, trainer.template)

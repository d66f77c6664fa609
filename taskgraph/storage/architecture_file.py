"""Read and write architecture.json, which describes the nets that all the models of a variant share."""

import json
from typing import Any, Union

from pydantic import TypeAdapter

from taskgraph.features.preprocessor import FeatureSet
from taskgraph.graph.options.level_options import ROW_LEVEL, Level
from taskgraph.graph.plan import Feed
from taskgraph.models.heads import Head
from taskgraph.models.learners.learner_registry import list_learner_classes
from taskgraph.models.net import Net
from taskgraph.models.trained_model import Architecture, TaskOutput
from taskgraph.schema import to_saved_dict


def dump_architecture(architecture: Architecture) -> bytes:
    """Return `architecture` as JSON. The keys are part of the saved format."""
    nets = {
        name: {
            "name": net.name,
            "body": to_saved_dict(net.learner),
            "head": net.head and to_saved_dict(net.head),
            "reading": to_saved_dict(net.inputs),
            "links": [{"source": feed.node, "kind": feed.kind, "width": feed.width} for feed in net.feeds],
            "levels": [net.level, net.context_level],
        }
        for name, net in architecture.nets.items()
    }
    outputs = {task: to_saved_dict(output) for task, output in architecture.outputs.items()}
    return json.dumps({"designs": nets, "outputs": outputs}, indent=1).encode()


def load_architecture(content: bytes) -> Architecture:
    """Parse and validate the JSON `content` that `dump_architecture` returned."""
    saved = json.loads(content)
    learner_type: Any = Union[*list_learner_classes()]
    # "body" is the net's learner, "reading" its inputs, and "links" its feeds.
    parts_adapter = TypeAdapter(tuple[learner_type, Head | None, FeatureSet])
    levels_adapter = TypeAdapter(tuple[Level, Level])
    nets = {}
    for name, entry in saved["designs"].items():
        learner, head, inputs = parts_adapter.validate_python((entry["body"], entry["head"], entry["reading"]))
        feeds = tuple(Feed(link["source"], link["kind"], width=link["width"]) for link in entry["links"])
        level, context_level = levels_adapter.validate_python(entry.get("levels", (ROW_LEVEL, ROW_LEVEL)))
        nets[name] = Net(entry["name"], learner, head, inputs, feeds, level, context_level)
    return Architecture(nets, TypeAdapter(dict[str, TaskOutput]).validate_python(saved["outputs"]))

"""ONNX: the graph, with its initialisers and the weights that nodes hold as attributes."""

from __future__ import annotations

from collections import Counter

from tensorctl_engine.core.tensor import Tensor
from tensorctl_engine.formats.checkpoint import Checkpoint, MetadataValue, text_or_blob
from tensorctl_engine.formats.onnx.fields import EntryField, ModelField
from tensorctl_engine.formats.onnx.tensors import ExternalData, saved_tensor
from tensorctl_engine.formats.onnx.walk import Walk, domain_name
from tensorctl_engine.io.protobuf import Message, read_message
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import check_expansion, damaged


def read(source: ByteSource) -> Checkpoint:
    file = source.name
    model = read_message(source, 0, source.size)
    needs_opset = model.integer(ModelField.IR_VERSION) >= 3
    if ModelField.GRAPH not in model or (needs_opset and ModelField.OPSET_IMPORT not in model):
        raise damaged(file, "it ends without the graph or the operator sets of an ONNX model")
    walk = Walk(file)
    graph = walk.graph(model.message(ModelField.GRAPH), "", 0)
    functions = dict(map(walk.function, model.messages(ModelField.FUNCTIONS)))
    for number, training in enumerate(model.messages(ModelField.TRAINING_INFO)):
        for field, label in enumerate(("initialization", "algorithm"), 1):
            walk.graph(training.message(field), f"training.{number}.{label}/", 0)

    places = [slot.stated.data for slot in walk.slots if isinstance(slot.stated.data, dict)]
    external = ExternalData(file, places)
    uses = Counter(slot.stated.name for slot in walk.slots if slot.is_listed)
    tensors = []
    for holder, key, stated, is_listed in walk.slots:
        # The branches of an If may each have a tensor of one name.
        name = stated.name if uses[stated.name] <= 1 else stated.scope + stated.name
        saved = saved_tensor(file, name, stated, external)
        holder[key] = saved if is_listed else saved._replace(name=None)
        if is_listed:
            tensors.append(saved)
    nbytes = sum(saved.content.nbytes for saved in tensors if isinstance(saved.content, Tensor))
    check_expansion(nbytes, sum(s.size for s in (source, *external.files.values())), file)
    opsets = {
        domain_name(opset.text(EntryField.KEY)): opset.integer(EntryField.VALUE)
        for opset in model.messages(ModelField.OPSET_IMPORT)
    }
    return Checkpoint(
        tensors,
        _metadata(model),
        companions=[other.name for other in external.files.values()],
        graphs={"": graph._replace(opsets=opsets, functions=functions)},
    )


def _metadata(model: Message) -> dict[str, MetadataValue]:
    metadata: dict[str, MetadataValue] = {"ir_version": model.integer(ModelField.IR_VERSION)}
    for field in (ModelField.PRODUCER_NAME, ModelField.PRODUCER_VERSION):
        metadata[field.name.lower()] = text_or_blob(model.data(field))
    for opset in model.messages(ModelField.OPSET_IMPORT):
        metadata[f"opset.{opset.text(EntryField.KEY) or 'ai.onnx'}"] = opset.integer(
            EntryField.VALUE
        )
    for entry in model.messages(ModelField.METADATA_PROPS):
        metadata[f"props.{entry.text(EntryField.KEY)}"] = text_or_blob(entry.data(EntryField.VALUE))
    return metadata

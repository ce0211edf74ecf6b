"""The messages of API-4 to API-10, as far as we read or write them.

A map is declared as its list of entries, which is the same on the wire.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_BRAIN = {
    1: "int32 vector_size",
    2: "int32 stacks",
    3: "int32[] action_sizes",
    4: "Camera[] cameras",
    6: "int32 is_continuous",
}
_SCHEMA = {
    "Envelope": {1: "Header header", 2: "Output unity_output", 3: "Input unity_input"},
    "Header": {1: "int32 status"},
    "Output": {1: "Report rl_output", 2: "Hello rl_initialization_output"},
    "Hello": {5: "bytes[] brains", 6: "Parameters parameters"},
    "Parameters": {1: "Parameter[] entries"},
    "Parameter": {1: "string name", 2: "float value"},
    "FirstBrain": _BRAIN | {8: "string name", 9: "int32 control"},  # API-4
    "Brain": _BRAIN | {7: "string name", 8: "int32 control"},
    "Camera": {1: "int32 width", 2: "int32 height", 3: "bool is_grey"},
    # No build fills the side channel. It is declared so that both generations read alike.
    "Report": {1: "bool global_done", 2: "BrainReport[] brains", 3: "bytes side_channel"},
    "BrainReport": {1: "string name", 2: "Agents agents"},
    "Agents": {1: "Agent[] entries"},
    "Agent": {
        1: "float[] vector",
        2: "bytes[] images",
        7: "float reward",
        8: "bool done",
        9: "bool max_step_reached",
        10: "int32 id",
        11: "bool[] forbidden",
    },
    "Input": {1: "Orders rl_input", 2: "Seed rl_initialization_input"},
    "Seed": {1: "int32 seed"},
    "Orders": {
        1: "BrainOrders[] brains",
        2: "Parameters parameters",
        3: "bool is_training",
        4: "int32 command",
    },
    "BrainOrders": {1: "string name", 2: "Actions actions"},
    "Actions": {1: "Action[] entries"},
    "Action": {1: "float[] values"},
}


def _build_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="legacy.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            kind, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            kind = kind.removesuffix("[]")
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Envelope, FirstBrain, Brain = _build_classes("Envelope", "FirstBrain", "Brain")

"""What ML-Agents asks of a version 3 model. Unity's own files must pass, as ours must."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto

# Those in Unity's own models, and a few more that Barracuda and Sentis both list.
OPERATORS = {
    *("Add", "ArgMax", "Cast", "Clip", "Concat", "Constant", "Conv", "Div", "Exp", "Gemm"),
    *("Identity", "LeakyRelu", "Less", "Log", "LSTM", "MatMul", "Mul", "Multinomial", "Pow"),
    *("RandomNormalLike", "ReduceMean", "ReduceSum", "Reshape", "Sigmoid", "Slice", "Softmax"),
    *("Sqrt", "Squeeze", "Sub", "Transpose", "Relu", "Tanh", "MaxPool", "Max", "Min"),
    *("ReduceMax", "InstanceNormalization"),
}
EARLY_OPERATORS = OPERATORS - {"ArgMax"}  # for the Barracuda of packages before 1.7


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_model(session, feed):
    return dict(
        zip([each.name for each in session.get_outputs()], session.run(None, feed), strict=True)
    )


def check_contract(model, deterministic):
    """Returns the sensors' shapes, the count of continuous actions, and the branches."""
    onnx.checker.check_model(model)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 9)]
    assert model.ir_version in (4, 6)
    assert {node.op_type for node in model.graph.node} <= OPERATORS

    shapes = {}
    for each in model.graph.input:
        batch, *rest = each.type.tensor_type.shape.dim
        assert batch.dim_param, f"{each.name} has a fixed batch size"
        assert each.type.tensor_type.elem_type == TensorProto.FLOAT
        shapes[each.name] = tuple(size.dim_value for size in rest)

    # Unity's loader reads the constants from one run on zeros.
    session = open_session(model)
    values = run_model(session, {name: np.zeros((1, *s), np.float32) for name, s in shapes.items()})
    for name, value in values.items():
        assert value.dtype == (np.int64 if name.endswith("discrete_actions") else np.float32), name
    assert values["version_number"].tolist() == [3]
    (memory,) = values["memory_size"].astype(int).tolist()
    (count,) = values.get("continuous_action_output_shape", np.zeros(1)).astype(int).tolist()
    (branches,) = values.get("discrete_action_output_shape", np.zeros((1, 0))).astype(int).tolist()

    sensors = [shapes[f"obs_{index}"] for index in range(sum("obs_" in name for name in shapes))]
    others = {"action_masks": (sum(branches),)} if branches else {}
    others |= {"recurrent_in": (1, memory)} if memory else {}
    assert {name: shape for name, shape in shapes.items() if "obs_" not in name} == others

    widths = {"continuous_actions": (count,), "discrete_actions": (len(branches),)}
    required = {name: shape for name, shape in widths.items() if shape != (0,)}
    assert required
    optional = {f"deterministic_{name}": shape for name, shape in required.items()}
    required |= {"recurrent_out": (1, memory)} if memory else {}
    values = run_model(session, {name: np.ones((5, *s), np.float32) for name, s in shapes.items()})
    batched = {name: value for name, value in values.items() if name.endswith(("actions", "_out"))}
    assert batched.keys() - optional.keys() == required.keys()
    assert not deterministic or optional.keys() <= batched.keys()
    for name, value in batched.items():
        assert value.shape == (5, *(required | optional)[name]), name
        if any(each.key == "action_bounds" for each in model.metadata_props):
            continue  # in a Gymnasium space's units
        if name.endswith("discrete_actions"):
            assert ((value >= 0) & (value < branches)).all()
        if name.endswith("continuous_actions"):
            assert np.abs(value).max() <= 1
    return sensors, count, branches

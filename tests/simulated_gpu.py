"""Train on a make-believe GPU, and write down the operators that ran on it.

    python simulated_gpu.py CONFIGS.json OPERATORS.json

Its tensors keep their values on the CPU, but follow the rules of Apple's GPU: none is a float64,
none mixes with a CPU's, and NumPy cannot read them. It cannot show how a real GPU computes.
Torch cannot forget a device, which is why this is a program.
"""

import json
import sys
import types
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import unity_rl
from unity_rl.runner import devices

aten = torch.ops.aten
TRANSFERS = aten._to_copy, aten.copy_
INDEXING = aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_
operators = set()


class GPUTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("this GPU has no float64")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="gpu:0", **layout
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, function, _, arguments=(), keywords=None):
        return run(function, arguments, keywords or {})

    def tolist(self):
        return self.held.tolist()

    def __reduce_ex__(self, protocol):  # a checkpoint is read to the CPU in any case
        return self.held.__reduce_ex__(protocol)

    def __repr__(self):
        return f"GPUTensor({self.held})"


def run(function, arguments, keywords):
    tensors = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
    on_gpu = any(isinstance(each, GPUTensor) for each in tensors)
    target = keywords.get("device")
    to_gpu = on_gpu if target is None else target.type == "gpu"
    if not (on_gpu or to_gpu):
        return function(*arguments, **keywords)
    operators.add(function.name().removeprefix("aten::"))
    for each in (each for each in tensors if not isinstance(each, GPUTensor) and each.dim()):
        if each.dtype == torch.float64:
            raise TypeError(f"{function} hands a float64 to the GPU")
        is_index = function.overloadpacket in INDEXING and isinstance(arguments[0], GPUTensor)
        if not (
            function.overloadpacket in TRANSFERS or (is_index and not each.is_floating_point())
        ):
            raise RuntimeError(f"{function} mixes tensors of the CPU and the GPU")
    inner, options = tree_map_only(GPUTensor, lambda each: each.held, (arguments, keywords))
    result = function(*inner, **options | ({} if target is None else {"device": devices.CPU}))
    if function._schema.is_mutable and torch.is_tensor(result):
        return keywords.get("out", arguments[0])
    if not to_gpu or result is None:
        return result
    result = tree_map_only(torch.Tensor, GPUTensor, result)
    return return_and_correct_aliasing(function, arguments, keywords, result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        return run(function, arguments, keywords or {})


def main(configs, report):
    module = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed=lambda seed: None,
        get_rng_state=lambda device: torch.zeros(1, dtype=torch.uint8),
        set_rng_state=lambda state, device: None,
    )
    _setup_privateuseone_for_python_backend("gpu", module)
    torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor() would go past the mode
    torch.autograd.set_multithreading_enabled(False)
    devices.GPU = torch.device("gpu:0")
    devices._LEAST_GAIN = devices._TRIAL_SECONDS = 0  # so it is tried, and then taken
    updates, seconds_per_step = {}, devices.seconds_per_step

    def loudly(*arguments):  # a failed trial would pass for a slow GPU
        try:
            return seconds_per_step(*arguments)
        except Exception as error:
            raise BaseException("the trial failed") from error

    devices.seconds_per_step = loudly
    for name, config in json.loads(Path(configs).read_text()).items():
        options = {"run_id": name, "progress": False}
        options["overrides"] = {"device": "auto", "final_evaluation_seconds": 0, "tape": False}
        with Factories():
            first = unity_rl.train(config, **options)["behaviors"]
            steps = max(each["steps"] for each in first.values())
            last = unity_rl.train(config, resume=True, max_steps=steps + 50, **options)
        updates[name] = min(each["updates"] for each in last["behaviors"].values())
    Path(report).write_text(json.dumps({"updates": updates, "operators": sorted(operators)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

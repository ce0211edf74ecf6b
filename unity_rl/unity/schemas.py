"""Make ``mlagents_envs`` importable on a current protobuf.

Its ``*_pb2.py`` files were generated for protobuf 3 and raise on anything newer. Each still holds
its schema as one bytes literal, so the importer here reads that literal, without running the
file, and builds an equivalent module from it.
"""

import ast
import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "mlagents_envs.communicator_objects."


def install() -> None:
    """Route later imports of Unity's message modules through this one."""
    if not any(isinstance(finder, _SchemaImporter) for finder in sys.meta_path):
        sys.meta_path.insert(0, _SchemaImporter())


class _SchemaImporter:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (name.startswith(_PACKAGE) and name.endswith("_pb2")):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from google.protobuf import descriptor_pb2, message_factory
        from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

        schema = _read_schema(Path(str(module.__file__)))
        for dependency in descriptor_pb2.FileDescriptorProto.FromString(schema).dependency:
            importlib.import_module(dependency.removesuffix(".proto").replace("/", ".") + "_pb2")
        descriptor = _descriptor_pool().AddSerializedFile(schema)
        contents = vars(module)
        contents["DESCRIPTOR"] = descriptor
        for name, message in descriptor.message_types_by_name.items():
            contents[name] = message_factory.GetMessageClass(message)
        for name, enum in descriptor.enum_types_by_name.items():
            contents[name] = EnumTypeWrapper(enum)
            contents.update({value.name: value.number for value in enum.values})


@functools.cache
def _descriptor_pool() -> Any:
    """A private pool, so that other copies of these schemas in the process cannot clash."""
    from google.protobuf import descriptor_pool

    return descriptor_pool.DescriptorPool()


def _read_schema(path: Path) -> bytes:
    for line in path.read_text(encoding="utf-8").splitlines():
        # The line reads: serialized_pb=_b('...')
        keyword, _, call = line.strip().partition("=")
        if keyword == "serialized_pb":
            return ast.literal_eval(call.removeprefix("_b")).encode("latin-1")
    raise ImportError(f"{path} holds no message schema. Reinstall mlagents-envs 0.28.0.")

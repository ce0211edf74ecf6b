"""Which behaviours have a user's encoder, and the weights that it starts from.

The user's code runs only if ``train`` is given it. All else is built from a stored trace.
"""

import logging
import zlib

import torch
from torch import Tensor

from unity_rl.errors import InputError
from unity_rl.models.traced_encoder import weights_in
from unity_rl.models.tracing import Traced, trace_encoder
from unity_rl.onnx_export.traced import unsupported_operation
from unity_rl.runner.context import RunContext
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.run_settings import store_changed_settings
from unity_rl.types import Spec

logger = logging.getLogger(__name__)


class OwnEncoders:
    def __init__(self, context: RunContext) -> None:
        self._settings, self._folder = context.settings, context.folder
        self._make = context.options.encoder
        self._traced: dict[tuple[str, Spec], Traced] = {}

    def trace(self, name: str, spec: Spec) -> Traced | None:
        """Of the encoder that the user has given, if any. One that cannot be used is refused."""
        if self._make is None:
            return None
        if self._settings.for_behavior(name).algorithm.architecture == "mlagents":
            raise InputError(
                f"'{name}' has algorithm.architecture mlagents, whose networks have no place for "
                "an encoder of your own. Leave out `encoder`, or start a new run without it."
            )
        if (name, spec) not in self._traced:
            with torch.random.fork_rng(devices=[]):
                seed = zlib.crc32(f"{self._settings.seed} {name}".encode(errors="replace"))
                torch.default_generator.manual_seed(seed)
                traced = trace_encoder(self._make, spec)
            if reason := unsupported_operation(traced.trace, spec):
                raise InputError(reason)
            self._traced[name, spec] = traced
        return self._traced[name, spec]

    def choose(self, name: str, spec: Spec, source: Checkpoint | None) -> dict[str, Tensor] | None:
        """Store the behaviour's trace with the run, and return its first weights, if it has one.

        ``source`` is the checkpoint that it resumes or starts from.
        """
        settings, traced = self._settings, self.trace(name, spec)
        stored = settings.for_behavior(name).algorithm.encoder
        if traced and source and source.settings.encoder != traced.trace.lines():
            which = "another encoder" if source.settings.encoder else "the built-in encoder"
            raise InputError(
                f"The weights of '{source.behavior}' were trained with {which}, and do not fit "
                "the one that is given. Leave out `encoder` to go on with theirs, or start a new "
                "run without those weights."
            )
        if source and source.settings.encoder:  # so that a new target has the same frozen layers
            lines, weights = source.settings.encoder, weights_in(source.algorithm["policy"])
        elif traced:
            lines, weights = traced.trace.lines(), traced.weights
        elif stored:
            raise InputError(
                f"The config says that '{name}' has an encoder of your own, but holds neither its "
                "code nor its weights. Give it as unity_rl.train(..., encoder=MyEncoder), or start "
                "from the run that trained it with --initialize-from. To use the built-in "
                "encoder, remove 'encoders' and 'algorithm.encoder' from the config."
            )
        else:
            if settings.encoders:
                logger.warning(
                    "'%s' has the built-in encoder, unlike others of this run, since no `encoder` "
                    "is given and it has no weights that were trained with one.",
                    name,
                )
            return None
        if lines != stored:
            settings.encoders[name] = lines
            store_changed_settings(settings, self._folder)
        return weights

"""Loads the source for one of the models that `starsd serve` was given.

The imports are inside the functions, because torch takes seconds to import and the service binds
its ports first.
"""

from __future__ import annotations

from starsd_vllm.errors import StarSDError
from starsd_vllm.sources.interface import Source
from starsd_vllm.sources.options import SourceOptions


def load_source(options: SourceOptions) -> Source:
    """Load the one draft model or EAGLE head that `options` name."""
    from starsd_vllm.models.eagle.cached_head import load_head, target_of
    from starsd_vllm.models.loading import load_model

    if target_of(options):
        if options.learn:
            raise StarSDError(f"--learn needs a draft model, and {options.model} is an EAGLE head.")
        from starsd_vllm.sources.eagle import EagleSource

        head, vocabulary, target = load_head(options)
        return EagleSource(head, vocabulary, target, options)
    if options.learn:
        return _load_learning(options)
    from starsd_vllm.sources.model import ModelSource

    model, vocabulary = load_model(options)
    return ModelSource(model, vocabulary, options)


def _load_learning(options: SourceOptions) -> Source:
    """Load a draft model together with what `--learn` needs to train its adapters."""
    from starsd_vllm.learning.trainer import Workspace
    from starsd_vllm.models.loading import load_model
    from starsd_vllm.sources.learner import LearningSource

    # A workspace is made from the checkpoint's own model, which only this callback gets to see.
    workspaces = list[Workspace]()
    model, vocabulary = load_model(
        options, lambda lm, device: workspaces.append(Workspace(lm, device, options.max_adapters))
    )
    return LearningSource(model, vocabulary, workspaces[0], options)

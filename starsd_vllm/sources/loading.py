"""Makes the source that `starsd serve` was asked for."""

from __future__ import annotations

from typing import cast

from starsd_vllm.errors import StarSDError
from starsd_vllm.sources.absent import NoModel
from starsd_vllm.sources.interface import Source
from starsd_vllm.sources.options import SourceOptions


def load_source(options: SourceOptions) -> Source:
    """torch and the compiled loops take seconds to import, and so come after the ports."""
    if options.memory_only:
        return cast(Source, NoModel(options))
    if options.learn:
        return _load_learning(options)
    from starsd_vllm.models.loading import LoadedHead, load_model

    loaded = load_model(options)
    if isinstance(loaded, LoadedHead):
        from starsd_vllm.sources.eagle import EagleSource

        return EagleSource(*loaded, options)
    from starsd_vllm.sources.model import ModelSource

    return ModelSource(*loaded, options)


def _load_learning(options: SourceOptions) -> Source:
    from starsd_vllm.learning.school import School
    from starsd_vllm.models.loading import LoadedHead, load_model
    from starsd_vllm.sources.learning_model import LearningSource

    schools, count = list[School](), options.max_adapters
    loaded = load_model(options, lambda lm, on: schools.append(School(lm, on, count)))
    if isinstance(loaded, LoadedHead):
        raise StarSDError(f"--learn needs a draft model, and {options.model} is an EAGLE head.")
    return LearningSource(*loaded, schools[0], options)

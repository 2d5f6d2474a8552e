"""Building a transformers model whose weights are deferred, with transformers' own loader."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from dtorch_models._checkpoint.deferred import Deferred, NeedsValuesError
from dtorch_models._checkpoint.files import HUB_OPTIONS, Checkpoint
from dtorch_models._checkpoint.sources import Source


def choose_class(checkpoint: Checkpoint, cls: Any, options: Mapping[str, Any]) -> Any:
    """The class given, or that the config names. An auto class is resolved."""
    if isinstance(cls, type) and issubclass(cls, nn.Module):
        return cls
    trust = {"trust_remote_code": options.get("trust_remote_code")}
    config: Any = options.get("config") or checkpoint.name
    if not isinstance(config, transformers.PreTrainedConfig):
        config = transformers.AutoConfig.from_pretrained(config, **checkpoint.hub, **trust)
    for name in () if cls else config.architectures or ():
        own = [
            auto for auto, path in getattr(config, "auto_map", {}).items() if str(path).endswith(f".{name}")
        ]
        if hasattr(transformers, name) and not (own and trust["trust_remote_code"]):
            return getattr(transformers, name)
        cls = cls or next((getattr(transformers, auto) for auto in own if hasattr(transformers, auto)), None)
    with torch.device("meta"):
        return type((cls or _usual_class(config)).from_config(config, **trust))


def _usual_class(config: Any) -> Any:
    """The auto class for a config that names none. An encoder-decoder's causal one is only its decoder."""
    if config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM
        if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
            return transformers.AutoModelForSpeechSeq2Seq
        return transformers.AutoModel
    own = getattr(config, "auto_map", {})
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


class _NoNewWeights(torch.overrides.TorchFunctionMode):
    """Leaves weights that the files lack on the meta device. With a wrong config, that may be all of them."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty_like and isinstance(args[0], nn.Parameter) and args[0].is_meta:
            self.used = True
            return func(args[0])
        return func(*args, **kwargs or {})


@contextmanager
def no_progress_bar() -> Iterator[None]:
    """Hide transformers' progress bars, since its work on deferred tensors takes no time."""
    set_hook = getattr(transformers.logging, "set_tqdm_hook", lambda hook: None)
    old = set_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_hook(old)


def _build(checkpoint: Checkpoint, cls: Any, sources: dict[str, Source], options: dict[str, Any]) -> Any:
    state = {key: Deferred(source) for key, source in sources.items()}
    fixed = {"state_dict": state, "ignore_mismatched_sizes": True, "output_loading_info": True}
    config = {"config": options.get("config") or checkpoint.name}
    with no_progress_bar():
        return cls.from_pretrained(None, **options | config | fixed)


def _check_stored_form(checkpoint: Checkpoint, cls: Any, sources: dict[str, Source], config: Any) -> None:
    """Name what is wrong in the files' own terms, such as the one expert of a fused weight that is absent."""
    with torch.device("meta"):
        model = cls(config)
    state = model.state_dict()
    wanted = {key: x.shape for key, x in revert_weight_conversion(model, state).items() if key not in state}
    kinds = {re.sub(r"\d+\.", "", key) for key in sources}
    checkpoint.check_fit(
        cls,
        [key for key in wanted if key not in sources and re.sub(r"\d+\.", "", key) in kinds],
        [(key, x.shape, wanted[key]) for key, x in sources.items() if x.shape != wanted.get(key, x.shape)],
    )


def build_transformers(
    checkpoint: Checkpoint, cls: Any, sources: dict[str, Source], strict: bool, options: dict[str, Any]
) -> Any:
    """A transformers model whose weights are Deferred tensors of these sources."""
    resize, guard = options.get("ignore_mismatched_sizes"), _NoNewWeights()
    try:
        with guard if strict and not resize else nullcontext():
            try:
                model, report = _build(checkpoint, cls, sources, options)
            except ValueError:  # choosing kernels fails on the meta device, and only the report is wanted
                if not guard.used:
                    raise
                model, report = _build(checkpoint, cls, sources, options | {"use_kernels": False})
    except RuntimeError as error:
        if "conversion" not in str(error):
            raise
        config = options.get("config") or checkpoint.name
        if not isinstance(config, transformers.PreTrainedConfig):
            config = cls.config_class.from_pretrained(config, **checkpoint.hub)
        _check_stored_form(checkpoint, cls, sources, config)
        raise NeedsValuesError("its weights cannot be converted without their values") from error
    missing, mismatched = (
        report["missing_keys"] if strict else (),
        () if resize else report["mismatched_keys"],
    )
    if mismatched:
        _check_stored_form(checkpoint, cls, sources, model.config)
    checkpoint.check_fit(cls, missing, mismatched)
    if guard.used:  # the class allows those weights to be absent, so they must be initialised after all
        model, _ = _build(checkpoint, cls, sources, options)

    model.name_or_path = model.config.name_or_path = checkpoint.name
    if model.can_generate() and hasattr(model, "adjust_generation_fn"):
        hub = dict.fromkeys(HUB_OPTIONS) | {"subfolder": ""} | checkpoint.hub
        settings = {key: value for key, value in options.items() if hasattr(model.generation_config, key)}
        trust = {"trust_remote_code": options.get("trust_remote_code")}
        given = options.get("generation_config")
        model.adjust_generation_fn(given, False, None, checkpoint.name, **settings | hub | trust)
    return model

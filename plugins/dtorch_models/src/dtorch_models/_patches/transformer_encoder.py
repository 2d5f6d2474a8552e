"""`nn.TransformerEncoder` on a padded batch, for which torch would build a nested tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import nn

import dtorch_core as dt
from dtorch_models._common.modules import StandIn


@dataclass(eq=False)
class _PaddedForward(StandIn):
    """Gives the nested path's result from dense tensors: padded tokens are unread, and leave as zeros."""

    encoder: nn.TransformerEncoder

    def arguments(self) -> tuple[object, ...]:
        return (self.encoder,)

    def __call__(
        self,
        src: torch.Tensor,
        mask: torch.Tensor | None = None,
        src_key_padding_mask: torch.Tensor | None = None,
        is_causal: bool | None = None,
    ) -> torch.Tensor:
        encoder, padding = self.encoder, src_key_padding_mask
        if padding is None or mask is not None or not self._would_nest(src, padding):
            return nn.TransformerEncoder.forward(encoder, src, mask, padding, is_causal)
        hidden = padding.bool()
        dropped = torch.arange(src.shape[1], device=src.device) >= (~hidden).sum(1, keepdim=True)
        if encoder.mask_check:  # torch then nests only if each row's padding is at its end
            at_ends = (hidden == dropped).all()
            dropped = dropped & (at_ends.redistribute() if isinstance(at_ends, dt.Tensor) else at_ends)
            padding = padding.masked_fill(dropped, -math.inf) if padding.is_floating_point() else padding
        else:
            padding = dropped
        output = src.masked_fill(dropped[..., None], 0)
        for layer in encoder.layers:
            output = layer(output, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=padding)
        output = output.masked_fill(dropped[..., None], 0)
        return output if encoder.norm is None else encoder.norm(output)

    def _would_nest(self, src: torch.Tensor, padding: torch.Tensor) -> bool:
        """Whether torch's own `forward` would take its nested-tensor path for these inputs."""
        first = self.encoder.layers[0]
        tensors = (src, *first.parameters())
        return (
            self.encoder.use_nested_tensor
            and torch.backends.mha.get_fastpath_enabled()
            and not (first.training or src.is_nested or torch.is_autocast_enabled())
            and (src.ndim, src.shape[:2]) == (3, padding.shape)
            and (padding.dtype == torch.bool or padding.is_floating_point())
            and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        )


def install_padded_encoders(model: nn.Module) -> None:
    """Give each `nn.TransformerEncoder` in a model a `forward` that builds no nested tensor."""
    for module in model.modules():
        if (
            isinstance(module, nn.TransformerEncoder)
            and type(module).forward is nn.TransformerEncoder.forward
        ):
            vars(module).setdefault("forward", _PaddedForward(module))

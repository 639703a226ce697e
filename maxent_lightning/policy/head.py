"""The output head, a chunk of tokens at a time, so that memory never grows as tokens times vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Logits per chunk. A CPU is fastest when they nearly fit its cache; a GPU, with few and large kernels.
_CHUNK_LOGITS = {"cpu": 2**23}
_ACCELERATOR_CHUNK_LOGITS = 2**27


def compute_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a matrix product with this weight runs."""
    device_type = weight.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype


class Head:
    """A model's last linear layer, with what the model does to its logits. Columns past `vocab_size` are padding."""

    def __init__(self, layer: nn.Linear, vocab_size: int, scale: float = 1.0, softcap: float | None = None) -> None:
        self.layer, self.vocab_size, self.scale, self.softcap = layer, vocab_size, scale, softcap

    def logits(self, hidden: Tensor) -> Tensor:
        """Map [K, hidden] to float32 [K, V], for the few tokens of a sampling step. It has no gradient."""
        return self.adjust_(self.layer(hidden)[:, : self.vocab_size].detach().float())

    def score(
        self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Log-probabilities [K] of the targets [K] and, on request, the entropy [K]. Both are differentiable."""
        weight, bias = self.layer.weight, self.layer.bias
        return _ChunkedScore.apply(hidden, weight, bias, targets, self, temperature, with_entropy)

    def adjust_(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)


class _Projection:
    """The head's weights, cut to the vocabulary and cast once for all chunks."""

    def __init__(self, weight: Tensor, bias: Tensor | None, head: Head, temperature: float, dtype: torch.dtype) -> None:
        self.head, self.temperature = head, temperature
        self.weight = weight[: head.vocab_size].to(dtype)
        self.bias = None if bias is None else bias[: head.vocab_size].to(dtype)

    def chunks(self, tokens: int) -> list[slice]:
        size = max(1, _CHUNK_LOGITS.get(self.weight.device.type, _ACCELERATOR_CHUNK_LOGITS) // len(self.weight))
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.adjust_(F.linear(hidden, self.weight, self.bias).float(), self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of the logits in the linear layer's output."""
        factor, softcap = self.head.scale / self.temperature, self.head.softcap
        return factor if softcap is None else factor * (1 - (logits * (self.temperature / softcap)).square_())


class _ChunkedScore(torch.autograd.Function):
    """Keeps no logits: the backward pass computes each chunk's again and turns them into gradients in place."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        temperature: float,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.settings = head, temperature, compute_dtype(weight)
        projection = _Projection(weight, bias, *ctx.settings)
        hidden = hidden.to(projection.weight.dtype)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(logprobs) if with_entropy else None
        for chunk in projection.chunks(len(hidden)):
            log_p = projection.logits(hidden[chunk]).log_softmax(-1)
            logprobs[chunk] = log_p.gather(-1, targets[chunk, None])[:, 0]
            if entropy is not None:
                entropy[chunk] = -log_p.exp().mul_(log_p).sum(-1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        projection = _Projection(weight, bias, *ctx.settings)
        vocab_size = len(projection.weight)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        if grad_logprobs is None:
            grad_logprobs = hidden.new_zeros(len(hidden), dtype=torch.float32)

        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in projection.chunks(len(hidden)):
                logits = projection.logits(hidden[chunk])
                # In logit v, log p[target] has the derivative [v = target] - p[v], and H has -p[v] (log p[v] + H).
                pull = -grad_logprobs[chunk, None]
                if grad_entropy is not None:
                    pull = logits.log_softmax(-1).add_(entropy[chunk, None]).mul_(-grad_entropy[chunk, None]).add_(pull)
                grad = logits.softmax(-1).mul_(pull).scatter_add_(-1, targets[chunk, None], grad_logprobs[chunk, None])
                grad = grad.mul_(projection.slope(logits)).to(hidden.dtype)

                grad_hidden[chunk] = grad @ projection.weight
                if grad_bias is not None:
                    grad_bias[:vocab_size] += grad.sum(0)
                if grad_weight is not None and grad.dtype == grad_weight.dtype:
                    grad_weight[:vocab_size].addmm_(grad.T, hidden[chunk])
                elif grad_weight is not None:
                    grad_weight[:vocab_size] += grad.T @ hidden[chunk]
        return grad_hidden, grad_weight, grad_bias, None, None, None, None

"""The slow and obvious way to score: one row at a time, through the model's own forward, with all logits in memory."""

import torch
from torch.nn.utils.rnn import pad_sequence


def plain_scores(model, prompts, completions, vocab_size=None, temperature=1.0):
    """Log-probabilities and entropy [N, T], padded with 0."""
    logprobs, entropies = [], []
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = model(torch.tensor([[*prompt, *completion]]), use_cache=False).logits[0].float()
        log_p = (logits[len(prompt) - 1 : -1, :vocab_size] / temperature).log_softmax(-1)
        logprobs.append(log_p[range(len(completion)), list(completion)])
        entropies.append(-(log_p.exp() * log_p).sum(-1))
    return pad_sequence(logprobs, batch_first=True), pad_sequence(entropies, batch_first=True)


def plain_greedy(model, prompt, length, vocab_size, end_id):
    tokens = list(prompt)
    with torch.no_grad():
        while len(tokens) < len(prompt) + length and tokens[len(prompt) :][-1:] != [end_id]:
            tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1, :vocab_size].argmax()))
    return tokens[len(prompt) :]


def gradient(loss, model):
    """All of the loss's gradient as one vector."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights, materialize_grads=True)])


def assert_same_vector(got, want, tolerance=1e-4):
    """Equal up to a share of the vector's length, which tiny entries cannot upset."""
    assert want.norm() > 0
    assert (got - want).norm() <= tolerance * want.norm(), f"off by {(got - want).norm() / want.norm():.2e}"

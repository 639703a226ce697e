import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from maxent_lightning.sampling.choice import draw, keep_likeliest


@given(st.integers(0, 999), st.floats(0.2, 6), st.none() | st.integers(1, 3000), st.sampled_from([0.1, 0.6, 0.95, 1]))
def test_the_tokens_kept_are_those_of_a_full_sort(seed, sharpness, top_k, top_p):
    logits = sharpness * torch.randn(3, 2000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    expected = TopKLogitsWarper(top_k or 2000)(None, logits)
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected
    assert torch.equal(keep_likeliest(logits.softmax(-1), top_k, top_p) > 0, expected.isfinite())


def test_neighbouring_seeds_and_positions_draw_independently():
    seeds, weights = torch.arange(16_000), torch.ones(16_000, 4)
    first = draw(weights, seeds, seeds * 0)
    for other in (draw(weights, seeds, seeds * 0 + 1), draw(weights, seeds + 1, seeds * 0)):
        assert ((4 * first + other).bincount() - 1000).abs().max() < 130  # 4 standard deviations


def test_rounding_hardly_ever_changes_a_draw_even_in_a_flat_vocabulary():
    generator, seeds = torch.Generator().manual_seed(0), torch.arange(300)
    weights = torch.rand(300, 20_000, generator=generator)
    rounded = weights * (1 + 1e-5 * torch.randn(weights.shape, generator=generator))
    assert (draw(weights, seeds, seeds) != draw(rounded, seeds, seeds)).sum() <= 1  # these hold one true tie

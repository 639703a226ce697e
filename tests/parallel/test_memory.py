"""Sharding saves the memory that it should, by the allocator's own count."""

import pytest

from benchmarks.sharding_memory import measure, save_model
from tests.parallel.strategies import SHARD_WEIGHTS


@pytest.fixture(scope="module")
def larger_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("larger")
    return folder, save_model(folder, hidden_size=256, layers=16)


@pytest.mark.parametrize("name", SHARD_WEIGHTS)
def test_a_rank_holds_its_share_and_can_sample_without_the_whole_model(cluster, name, larger_model):
    folder, model_bytes = larger_model
    copies = {column: size / model_bytes for column, size in measure(cluster, name, folder).items()}
    # One device holds 4 copies: weights, gradients and two moments. FSDP lets go of a gradient only in the next pass.
    held = copies["weights"] + copies["gradients"] + copies["optimizer"]
    assert 3.9 / cluster.size < held < (5 if name == "fsdp" else 4) / cluster.size + 0.4
    assert copies["sharded"] < 0.4 < copies["gathered"] < 1.4

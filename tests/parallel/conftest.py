import pytest
import torch

from tests.parallel.strategies import Cluster, import_deepspeed

pytest.register_assert_rewrite("tests.parallel.runs")


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.ranks), pytest.param("cuda", marks=pytest.mark.gpu)])
def cluster(request):
    """Two CPU ranks or, under the `gpu` marker, up to two GPUs."""
    if request.param == "cpu":
        import_deepspeed()
        return Cluster("cpu", 2)
    if not torch.cuda.device_count():
        pytest.skip("needs CUDA")
    return Cluster("cuda", min(2, torch.cuda.device_count()))

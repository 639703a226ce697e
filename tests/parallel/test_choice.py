import pytest
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy

from maxent_lightning import UsageError
from maxent_lightning.parallel import check_can_resume


def test_shards_are_refused_by_a_strategy_that_cannot_read_them(tmp_path):
    check_can_resume(ModelParallelStrategy(), tmp_path)
    with pytest.raises(UsageError, match="written under FSDP"):
        check_can_resume(SingleDeviceStrategy(), tmp_path)
    (tmp_path / "latest").touch()
    with pytest.raises(UsageError, match="written under DeepSpeed"):
        check_can_resume(ModelParallelStrategy(), tmp_path)

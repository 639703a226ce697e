from maxent_lightning.learning.weighing import _modes_found
from maxent_lightning.rollout import Grade, Group


def test_a_wrong_answer_that_earns_a_reward_is_no_mode():
    correct = [Grade(1.1, {}, True, key) for key in ("4", "4", "8", None)]
    well_formed = [Grade(0.1, {}, False)] * 4
    assert _modes_found(Group(prompt=None, completions=[], grades=correct + well_formed)) == 3
    assert _modes_found(Group(prompt=None, completions=[], grades=well_formed)) == 0

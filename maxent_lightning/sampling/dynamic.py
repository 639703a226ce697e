"""Dynamic sampling (DAPO, Yu et al. 2025): trade groups that teach nothing for fresh prompts."""

from collections.abc import Callable

from maxent_lightning.rollout import Group, Prompt
from maxent_lightning.sampling.actor import Drawn


def draw_with_refills(
    prompts: list[Prompt],
    draw: Callable[[list[Prompt], int], Drawn],
    take: Callable[[int], list[Prompt]],
    rounds: int,
) -> tuple[list[Group], Drawn]:
    """One group for each prompt to train on, and everything that was drawn on the way.

    `draw` is given prompts and the number of the round; `take` gives up to so many fresh prompts. A group without a
    signal stays only if the rounds or the prompts run out, so a rollout's size, and with it the loss's scale, is fixed.
    """
    drawn = draw(prompts, 0)
    kept = list(drawn.groups)
    for number in range(1, rounds + 1):
        silent = [place for place, group in enumerate(kept) if not group.has_signal]
        if not silent or not (fresh := take(len(silent))):
            break
        refill = draw(fresh, number)
        drawn.extend(refill)
        for place, group in zip(silent, refill.groups, strict=False):
            kept[place] = group
    return kept, drawn

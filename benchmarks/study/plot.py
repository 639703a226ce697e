"""The study's figure: each arm's seeds, mean and interval, on three held-out scores."""

from matplotlib.figure import Figure

from benchmarks.study import design
from benchmarks.study.results import interval, scores

_PANELS = {
    "mean@8": "Right answers (mean@8)",
    "pass@8": "Any of 8 right (pass@8)",
    "distinct@8": "Different right answers (distinct@8)",
}
_BASELINE_COLOUR, _COLOUR, _GREY = "#e0700b", "#2563c9", "#667085"


def plot(arms, path):
    """`arms` maps titles to runs, and holds the baseline."""
    baseline = design.ARMS[design.BASELINE].title
    titles = sorted(arms, key=lambda title: interval(arms[title], "distinct@8").mean)
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (metric, heading) in zip(figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        axes.axvline(interval(arms[baseline], metric).mean, color=_BASELINE_COLOUR, linewidth=1, linestyle="dotted")
        for row, title in enumerate(titles):
            (mean, low, high), by_seed = interval(arms[title], metric), scores(arms[title], metric).mean(axis=1)
            colour = _BASELINE_COLOUR if title == baseline else _COLOUR if len(by_seed) > 1 else _GREY
            axes.hlines(row, low, high, color=colour, alpha=0.25, linewidth=7)
            axes.plot(by_seed, [row] * len(by_seed), "|", color=colour, markersize=7)
            axes.plot(mean, row, "o", color=colour, markersize=6)
        axes.set_title(heading, fontsize=10.5, loc="left")
        axes.set_yticks(range(len(titles)), titles)
        axes.set_xlim(0, None if metric == "distinct@8" else 1)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    caption = (
        f"SmolLM2-135M-Instruct after {design.STEPS} steps, on {design.TEST_PROMPTS} held-out prompts. "
        f"Dot: the mean of {len(design.SEEDS)} seeds. Ticks: the seeds. Band: a 95% interval."
    )
    figure.supxlabel(caption, fontsize=9, color=_GREY)
    figure.savefig(path, dpi=160)

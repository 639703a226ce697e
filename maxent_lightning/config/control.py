"""The controllers that steer alpha, tau and beta between steps. docs/controllers.md has their rules."""

from dataclasses import dataclass

from maxent_lightning.config.checks import above, at_least, between, unused
from maxent_lightning.errors import require

_SECTION = "model.control"


@dataclass(frozen=True, kw_only=True)
class AdaptiveAlphaConfig:
    """Scale alpha by how far the previous step's KL was from a threshold."""

    kl_threshold: float = 0.04
    """The KL at which alpha is left as it is."""
    raise_on_low_kl: bool = False
    """Raise alpha below the threshold."""
    lower_on_high_kl: bool = False
    """Lower alpha above the threshold."""
    disable_outside_trust_zone: bool = False
    """Set alpha to 0 above the threshold."""
    gain: float = 1.0
    """Slope of the multiplier."""
    max_multiplier: float = 2.0
    """Largest multiplier."""
    min_multiplier: float = 0.5
    """Smallest multiplier."""

    def __post_init__(self) -> None:
        section = f"{_SECTION}.adaptive_alpha"
        above(0, section, kl_threshold=self.kl_threshold, min_multiplier=self.min_multiplier)
        at_least(0, section, gain=self.gain)
        at_least(1, section, max_multiplier=self.max_multiplier)
        between(0, 1, section, min_multiplier=self.min_multiplier)
        require(
            self.raise_on_low_kl or self.lower_on_high_kl or self.disable_outside_trust_zone,
            f"{section} needs raise_on_low_kl, lower_on_high_kl or disable_outside_trust_zone.",
        )


@dataclass(frozen=True, kw_only=True)
class TargetEntropyConfig:
    """Steer alpha so that the mean token entropy follows a target. Give either nats or fraction."""

    nats: float | None = None
    """Entropy to aim at."""
    fraction: float | None = None
    """Entropy to aim at, as a share of the first step's."""
    final_target: float | None = None
    """Move the target linearly to this value, in the same unit."""
    horizon: int = 0
    """Steps that the move takes."""
    learning_rate: float = 0.25
    """Step size on the logarithm of alpha's level, per unit of relative error."""
    min: float = 0.0
    """Smallest alpha."""
    max: float = 5.0
    """Largest alpha."""

    def __post_init__(self) -> None:
        section = f"{_SECTION}.target_entropy"
        require((self.nats is None) != (self.fraction is None), f"{section} needs either nats or fraction.")
        above(0, section, nats=self.nats, fraction=self.fraction, final_target=self.final_target)
        at_least(0, section, horizon=self.horizon, learning_rate=self.learning_rate, min=self.min)
        above(self.min, section, max=self.max)
        require((self.final_target is None) == (not self.horizon), f"{section}: set final_target and horizon together.")


@dataclass(frozen=True, kw_only=True)
class TauControlConfig:
    """Steer tau so that the entropy of the listwise target weights follows a target."""

    target: float
    """Weight entropy to aim at, in nats; at most the logarithm of the group size."""
    final_target: float | None = None
    """Move the target linearly to this value."""
    horizon: int = 0
    """Steps that the move takes."""
    learning_rate: float = 0.0
    """Step size on log tau. Leave it at 0 if the meta controller steers tau."""
    min: float = 0.0
    """Smallest tau."""
    max: float | None = None
    """Largest tau."""
    warmup_steps: int | None = None
    """Steps before tau moves; null means the learning rate's warm-up."""

    def __post_init__(self) -> None:
        section = f"{_SECTION}.tau"
        at_least(0, section, target=self.target, final_target=self.final_target, horizon=self.horizon, min=self.min)
        at_least(0, section, learning_rate=self.learning_rate, warmup_steps=self.warmup_steps)
        at_least(self.min, section, max=self.max)
        require((self.final_target is None) == (not self.horizon), f"{section}: set final_target and horizon together.")


@dataclass(frozen=True, kw_only=True)
class BetaControlConfig:
    """Steer beta, by multiplying it, so that the KL follows a target."""

    kl_target: float
    """KL per token to aim at."""
    horizon: int = 10_000
    """Beta changes by at most step_size / horizon of itself per step."""
    step_size: float = 0.2
    """Bound on the relative error of the KL."""

    def __post_init__(self) -> None:
        above(0, f"{_SECTION}.beta", kl_target=self.kl_target, horizon=self.horizon, step_size=self.step_size)


@dataclass(frozen=True, kw_only=True)
class MetaControlConfig:
    """Steer tau and beta by adding to them, in place of their own controllers."""

    tau_learning_rate: float = 0.0
    """Step size on tau, whose target and bounds are those of model.control.tau."""
    beta_learning_rate: float = 0.0
    """Step size on beta."""
    kl_target: float | None = None
    """KL per token to aim at."""
    beta_grad_clip: float | None = None
    """Bound on KL minus its target."""
    every_n_steps: int = 1
    """Steps between updates."""

    def __post_init__(self) -> None:
        section = f"{_SECTION}.meta"
        at_least(0, section, tau_learning_rate=self.tau_learning_rate, beta_learning_rate=self.beta_learning_rate)
        above(
            0, section, kl_target=self.kl_target, beta_grad_clip=self.beta_grad_clip, every_n_steps=self.every_n_steps
        )
        if self.beta_learning_rate:
            require(self.kl_target, f"{section}.beta_learning_rate needs a kl_target.")
        else:
            require(self.tau_learning_rate, f"{section} has nothing to steer: give it a learning rate.")
            unused(self, section, ["kl_target", "beta_grad_clip"], "while beta_learning_rate is 0")


@dataclass(frozen=True, kw_only=True)
class ControlConfig:
    """The controllers. All are off by default."""

    adaptive_alpha: AdaptiveAlphaConfig | None = None
    """Scale the alpha of maxent_entropy by the KL."""
    target_entropy: TargetEntropyConfig | None = None
    """Steer the alpha of maxent_entropy by the entropy."""
    tau: TauControlConfig | None = None
    """Steer the tau of maxent_listwise."""
    beta: BetaControlConfig | None = None
    """Steer beta."""
    meta: MetaControlConfig | None = None
    """Steer tau and beta additively."""
    reset_on_resume: bool = False
    """On resuming, start again from the configured alpha, tau and beta, not from the checkpoint's."""

    def __post_init__(self) -> None:
        require(not (self.meta and self.beta), f"{_SECTION}.meta replaces {_SECTION}.beta. Choose one of them.")
        require(
            not (self.adaptive_alpha and self.target_entropy),
            f"{_SECTION}.adaptive_alpha and {_SECTION}.target_entropy both steer alpha. Choose one of them.",
        )
        if self.meta and self.meta.tau_learning_rate:
            require(self.tau, f"{_SECTION}.meta.tau_learning_rate needs {_SECTION}.tau.target.")
        if self.meta and self.tau:
            require(self.meta.tau_learning_rate, f"{_SECTION}.tau needs {_SECTION}.meta.tau_learning_rate under meta.")
            unused(self.tau, f"{_SECTION}.tau", ["learning_rate", "warmup_steps"], "under the meta controller")
        elif self.tau:
            require(self.tau.learning_rate, f"{_SECTION}.tau.learning_rate must be above 0.")
        if not (self.watches_kl or self.tau or self.target_entropy):
            unused(self, _SECTION, ["reset_on_resume"], "without a controller")

    @property
    def watches_kl(self) -> bool:
        return bool(self.adaptive_alpha or self.beta or (self.meta and self.meta.beta_learning_rate))

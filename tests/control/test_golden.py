from dataclasses import replace

import pytest

from maxent_lightning import (
    AdaptiveAlphaConfig,
    BetaControlConfig,
    ControlConfig,
    ListwiseConfig,
    MetaControlConfig,
    ObjectiveConfig,
    TauControlConfig,
)
from maxent_lightning.control import Controls, Measurements
from tests.support.golden import assert_matches, cases


def tau_control(old, **settings):
    """The original's three names for the target, as our two."""
    plain, start, final = (old[f"maxent_target_weight_entropy{suffix}"] for suffix in ("", "_start", "_final"))
    if (start or plain) is None:
        return None
    horizon = old["maxent_target_weight_entropy_horizon"]
    bounds = {"min": old["maxent_tau_min"], "max": old["maxent_tau_max"] or None}
    return TauControlConfig(
        target=start or plain, final_target=(final or plain) if horizon else None, horizon=horizon, **bounds, **settings
    )


def listwise(old):
    return ObjectiveConfig("maxent_listwise", beta=old.get("beta", 0), listwise=ListwiseConfig(tau=old["maxent_tau"]))


def history(make_controls, **series):
    """The metrics after each step. Every step is taken by new controllers, restored from the last ones' state."""
    state, after = make_controls().state_dict(), []
    for step, values in enumerate(zip(*series.values(), strict=True)):
        controls = make_controls()
        controls.load_state_dict(state)
        controls.update(Measurements(step, **dict(zip(series, map(float, values), strict=True))))
        state = controls.state_dict()
        after.append(controls.metrics())
    return {name: [metrics.get(name) for metrics in after] for name in after[-1]}


@cases("adaptive_alpha")
def test_adaptive_alpha(case):
    alpha, raises, lowers, gate, threshold, gain, most, least = case.input["config"].values()
    switches = {"raise_on_low_kl": raises, "lower_on_high_kl": lowers, "disable_outside_trust_zone": gate}
    shape = {"kl_threshold": threshold, "gain": gain, "max_multiplier": most, "min_multiplier": least}
    config = AdaptiveAlphaConfig(**switches, **shape) if raises or lowers or gate else None

    def make():
        return Controls(ObjectiveConfig(alpha=alpha), ControlConfig(adaptive_alpha=config))

    none_yet, *measured = case.input["kl"]
    assert none_yet is None
    assert_matches(case, alpha=[make().coefficients.alpha, *history(make, kl=measured)["maxent/alpha"]])


@cases("tau_controller")
def test_tau(case):
    old = case.input["config"]
    config = tau_control(old, learning_rate=old["maxent_tau_lr"], warmup_steps=old["maxent_tau_warmup_steps"])
    seen = history(
        lambda: Controls(listwise(old), ControlConfig(tau=config)), weight_entropy=case.input["weight_entropy"]
    )
    assert_matches(case, tau=seen["tau"])
    if config:
        assert_matches(case, entropy_ema=seen["weight_entropy_ema"], target=seen["weight_entropy_target"])


@cases("beta_controller")
def test_beta(case):
    beta, target, horizon, step_size = case.input["config"].values()
    config = ControlConfig(
        beta=BetaControlConfig(kl_target=target, horizon=horizon, step_size=step_size) if horizon else None
    )
    assert_matches(
        case, beta=history(lambda: Controls(ObjectiveConfig(beta=beta), config), kl=case.input["kl"])["beta"]
    )


@cases("meta_controller")
def test_meta(case):
    old = case.input["config"]
    tau = tau_control(old)
    meta = MetaControlConfig(
        tau_learning_rate=(old["controller_meta_tau_lr"] or old["controller_meta_lr"]) if tau else 0,
        beta_learning_rate=old["controller_meta_beta_lr"] or old["controller_meta_lr"],
        kl_target=old["kl_target"],
        beta_grad_clip=old["controller_meta_beta_grad_clip"] or None,
        every_n_steps=old["controller_meta_update_interval"],
    )
    series = {name: case.input[name] for name in ("weight_entropy", "kl")}
    seen = history(lambda: Controls(listwise(old), ControlConfig(tau=tau, meta=meta)), **series)
    assert_matches(case, tau=seen["tau"], beta=seen["beta"])


def test_tau_waits_for_the_learning_rate_and_never_reaches_zero():
    objective = listwise({"maxent_tau": 1.0})
    config = ControlConfig(tau=TauControlConfig(target=0.0, learning_rate=50.0))
    taus = history(lambda: Controls(objective, config, warmup_steps=2), weight_entropy=[1, 1, 1, 1, "nan"])["tau"]
    assert taus == [1, 1, 1, 1e-8, 1e-8]


def test_a_coefficient_that_nothing_steers_follows_the_config_on_resuming():
    objective, config = (
        ObjectiveConfig(alpha=0.1, beta=0.1),
        ControlConfig(beta=BetaControlConfig(kl_target=0.01, horizon=1)),
    )
    saved, resumed = Controls(objective, config), Controls(replace(objective, alpha=0.5, beta=0.5), config)
    saved.update(Measurements(0, kl=1.0))
    resumed.load_state_dict(saved.state_dict())
    assert (resumed.coefficients.alpha, resumed.coefficients.beta) == pytest.approx((0.5, 0.12))

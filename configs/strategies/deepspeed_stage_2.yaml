# ZeRO-2 shards the optimizer state and the gradients. It needs the deepspeed extra.
#   maxent-lightning fit --config YOURS.yaml --config configs/strategies/deepspeed_stage_2.yaml
trainer:
  strategy: deepspeed_stage_2
  devices: auto

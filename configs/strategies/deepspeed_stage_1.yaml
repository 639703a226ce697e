# ZeRO-1 shards the optimizer state. It needs the deepspeed extra.
#   maxent-lightning fit --config YOURS.yaml --config configs/strategies/deepspeed_stage_1.yaml
trainer:
  strategy: deepspeed_stage_1
  devices: auto

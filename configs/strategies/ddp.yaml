# Every GPU holds everything. Choose it whenever one GPU can train the model.
#   maxent-lightning fit --config YOURS.yaml --config configs/strategies/ddp.yaml
trainer:
  strategy: ddp
  devices: auto

# Sample from a `vllm serve` on this machine. docs/vllm.md gives the command that starts it.
#   maxent-lightning fit --config YOURS.yaml --config configs/vllm_server.yaml
sampler:
  class_path: maxent_lightning.VllmServerSampler
  init_args:
    url: http://localhost:8000
    weight_transfer: folder
    sample_ahead: false # true overlaps sampling with training, from weights that are one rollout old
    backfill: true # false stops the run, with a checkpoint, when the server fails

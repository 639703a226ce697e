# Sample with a vLLM engine on each rank's own device. Needs: pip install 'maxent-lightning[vllm]'
#   maxent-lightning fit --config YOURS.yaml --config configs/vllm_colocated.yaml
sampler:
  class_path: maxent_lightning.VllmColocatedSampler
  init_args:
    gpu_memory_utilization: 0.3
    sleep: true # the update gets the engine's memory

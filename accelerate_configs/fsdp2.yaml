# Several GPUs, with weights, gradients and optimizer sharded by FSDP2
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT  # for checkpoints; the finished model is saved whole
  fsdp_cpu_ram_efficient_loading: false  # tuneline shards a block at a time
  fsdp_offload_params: false

# Several GPUs, sharded by DeepSpeed ZeRO-3; needs `pip install deepspeed`
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
use_cpu: false
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false  # every process scores the model before it is sharded
  zero3_save_16bit_model: true
  gradient_accumulation_steps: 1  # tuneline accumulates
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none

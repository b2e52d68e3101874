# Several GPUs, each with the whole model; --num_processes says how many
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false

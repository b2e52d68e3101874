# Two machines of eight GPUs; give each its --machine_rank and the first one's --main_process_ip
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
use_cpu: false
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
# The run folder and HF_HOME must be on storage that all machines share.

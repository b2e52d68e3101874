# Two connected processes on the CPU
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
# MULTI_CPU would silently start one process. This starts two, and tuneline connects them over gloo.
# On a machine with GPUs, also set ACCELERATE_USE_CPU=true.

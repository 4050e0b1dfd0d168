# Source this file to run vLLM's official wheel without a GPU.
# Then start vLLM with: --dtype float32 --enforce-eager
# STARSD_CPU_OPS_ASYNC=1 keeps --async-scheduling on, which the CPU platform turns off.
# STARSD_CPU_OPS_FORK=1, with OMP_NUM_THREADS=1, forks vLLM's processes, to save time and memory.
# STARSD_CPU_OPS_RELOAD=1 leaves weights unpacked, so that vLLM can load new ones in their place.
# STARSD_CPU_OPS_STEP_MS=1=10,64=16 lets vLLM 0.36 verify adaptively without CUDA graphs. It states
#   that a step of 1 token takes 10 ms and one of 64 or more 16 ms, with a straight line between.
# If VLLM_PLUGINS is set, add starsd_cpu_ops to it.
export STARSD_CPU_OPS=1
export VLLM_TARGET_DEVICE=cpu
# vLLM's samplers are Triton kernels. It leaves Triton on when the device list is empty.
export TRITON_INTERPRET=1
export CUDA_VISIBLE_DEVICES=
export VLLM_CPU_KVCACHE_SPACE="${VLLM_CPU_KVCACHE_SPACE:-1}"
export VLLM_CPU_OMP_THREADS_BIND="${VLLM_CPU_OMP_THREADS_BIND:-nobind}"
export VLLM_HOST_IP=127.0.0.1
export VLLM_NO_USAGE_STATS=1

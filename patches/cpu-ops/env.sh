# Source this file to run vLLM's official wheel without a GPU, and then start vLLM with
# --dtype float32 --enforce-eager. If VLLM_PLUGINS is set, add starsd_cpu_ops to it.
#
# You may also set these variables:
#   STARSD_CPU_OPS_ASYNC=1
#       Keeps --async-scheduling on, which vLLM's CPU platform would turn off.
#   STARSD_CPU_OPS_FORK=1
#       Forks vLLM's processes, which saves time and memory. Set OMP_NUM_THREADS=1 with it.
#   STARSD_CPU_OPS_RELOAD=1
#       Leaves the weights unpacked, so that vLLM can load new ones over them.
#   STARSD_CPU_OPS_SLEEP=1
#       Makes vLLM's processes sleep while they wait for each other, which leaves the cores to other
#       engines. It adds a millisecond or two to a step, so the benchmarks do not set it.
#   STARSD_CPU_OPS_STEP_MS=1=10,64=16
#       Lets vLLM 0.36 verify adaptively without CUDA graphs, by stating what a step costs. In this
#       example a step of 1 token takes 10 ms, and a step of 64 or more takes 16 ms. The sizes
#       between them lie on a straight line.
export STARSD_CPU_OPS=1
export VLLM_TARGET_DEVICE=cpu
# vLLM's samplers are Triton kernels, so they run in Triton's interpreter. vLLM leaves Triton on
# when the list of devices is empty.
export TRITON_INTERPRET=1
export CUDA_VISIBLE_DEVICES=
export VLLM_CPU_KVCACHE_SPACE="${VLLM_CPU_KVCACHE_SPACE:-1}"
export VLLM_CPU_OMP_THREADS_BIND="${VLLM_CPU_OMP_THREADS_BIND:-nobind}"
export VLLM_HOST_IP=127.0.0.1
export VLLM_NO_USAGE_STATS=1

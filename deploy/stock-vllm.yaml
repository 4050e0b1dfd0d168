# A stock vLLM image with the plugin, which an init container installs from a ConfigMap:
#   pip wheel --no-deps --wheel-dir dist .
#   kubectl create configmap starsd-wheel --from-file=dist
#   kubectl apply -f deploy/stock-vllm.yaml
# It goes with the release `qwen3` and the Secret `search-key` of docs/operating.md.
apiVersion: v1
kind: Pod
metadata:
  name: engine
  labels: {starsd-client: "true"}
spec:
  enableServiceLinks: false
  initContainers:
    - name: plugin
      image: &vllm vllm/vllm-openai:v0.36.0
      # vLLM has all our dependencies but msgpack. With --no-deps, none of its own is replaced.
      command: [sh, -c, "python3 -m pip install --no-deps --target /plugin /wheel/*.whl msgpack"]
      volumeMounts:
        - {name: wheel, mountPath: /wheel}
        - {name: plugin, mountPath: /plugin}
  containers:
    - name: vllm
      image: *vllm
      command: [vllm, serve, Qwen/Qwen3-8B, --speculative-config]
      args: ['{"method": "starsd", "model": "tcp://qwen3-starsd:7400", "num_speculative_tokens": 4}']
      env:
        - {name: PYTHONPATH, value: /plugin}
        - {name: STARSD_KEY_FILE, value: /key/search.key}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        - {name: plugin, mountPath: /plugin, readOnly: true}
        - {name: key, mountPath: /key, readOnly: true}
  volumes:
    - {name: wheel, configMap: {name: starsd-wheel}}
    - {name: plugin, emptyDir: {}}
    - {name: key, secret: {secretName: search-key}}

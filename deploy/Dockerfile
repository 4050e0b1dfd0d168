# The draft service. From the repository's root: docker build -f deploy/Dockerfile -t starsd .
# For `--memory-only`, add --build-arg EXTRA=memory. That image has no torch and no compiler.
# On a GPU it needs NVIDIA driver 580 or later, since its torch is built for CUDA 13.0.
FROM python:3.12-slim
ARG EXTRA=service

# A draft model's CPU kernels, and Triton's launcher on a GPU, are compiled at start-up.
RUN [ "$EXTRA" = memory ] || { apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; }
COPY pyproject.toml README.md LICENSE requirements/dev.lock /src/
COPY starsd_vllm /src/starsd_vllm
# The lock pins torch, and all else, to the versions that were tested.
RUN python3 -m pip install --no-cache-dir --constraint /src/dev.lock "/src[$EXTRA]"

RUN useradd --uid 10001 --home-dir /cache --create-home starsd
USER 10001
# A user id that the cluster assigns has no entry in /etc/passwd, from which these would be read.
ENV HOME=/cache USER=starsd
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Every address, of IPv4 and IPv6. That also takes --keys or --insecure.
ENV STARSD_HOST=::
EXPOSE 7400 7401
ENTRYPOINT ["starsd", "serve"]

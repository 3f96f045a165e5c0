# docker build -t outrider:0.1.0 .
# torch's wheels bring CUDA 13, so a GPU host needs only an NVIDIA driver of release 580 or later. It runs on CPUs too.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE

# Triton compiles a launcher for each kernel with the C compiler. KubeRay's own probes call wget.
# UCX loads the RDMA libraries if the pod has such a device.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget libibverbs1 librdmacm1 ibverbs-providers \
    && rm -r /var/lib/apt/lists/*

# Into the system's Python: KubeRay starts Ray from a login shell, which resets PATH.
COPY . /opt/outrider
RUN pip install --no-cache-dir --constraint /opt/outrider/constraints.txt '/opt/outrider[nixl]' && rm -r /opt/outrider

RUN useradd --uid 1000 --create-home outrider && install -d -o outrider -g outrider /cache
USER 1000:1000
WORKDIR /home/outrider

# Models, compiled kernels and hang reports all go under /cache.
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8000
ENTRYPOINT ["outrider"]
CMD ["--help"]

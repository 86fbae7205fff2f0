# docker build -f k8s/Dockerfile --build-arg TORCH=cpu -t REGISTRY/ugp .
FROM python:3.14-slim

# cuda or cpu. PyTorch's CUDA build includes the CUDA libraries, and needs only the node's driver.
ARG TORCH=cuda

WORKDIR /app
COPY constraints.txt ./
RUN case "$TORCH" in \
      cuda) index= ;; \
      cpu) index="--index-url https://download.pytorch.org/whl/cpu" ;; \
      *) echo "TORCH must be cuda or cpu, got $TORCH" >&2; exit 2 ;; \
    esac \
    && pip install --no-cache-dir $index "$(grep '^torch==' constraints.txt)"

COPY pyproject.toml README.md ./
COPY envs envs
COPY ugp ugp
RUN pip install --no-cache-dir --constraint constraints.txt . && rm -r envs ugp
COPY launch launch
COPY k8s/autoscaler autoscaler

RUN useradd --uid 1000 --create-home ugp && install --directory --owner ugp runs
USER 1000
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the GPU driver here. NVIDIA's container runtime mounts what the capabilities name.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

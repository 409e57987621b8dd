# docker build -f deploy/Dockerfile -t titan-elastic:0.1.0 .
# torch's wheel brings CUDA's libraries, and the node its driver. Triton needs a C compiler at run time.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY configs/demo.toml configs/
COPY titan_elastic titan_elastic
RUN pip install --no-cache-dir --constraint requirements.lock ".[s3]" && useradd --uid 10001 --create-home trainer
# GKE mounts the driver here, and sets no paths. Elsewhere NVIDIA's container runtime adds the parts that are named.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /home/trainer
ENTRYPOINT ["titan-elastic"]

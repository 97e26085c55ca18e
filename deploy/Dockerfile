# From the repository's root: docker build --file deploy/Dockerfile --tag ckpt-service:0.3.0 .
# PyPI's torch brings its CUDA libraries, and the node supplies the driver.
FROM python:3.12-slim

# KubeRay's probes call wget, and Triton calls a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch==2.13.0

COPY pyproject.toml README.md /src/
COPY actors /src/actors
COPY ckpt_service /src/ckpt_service
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[metrics,examples]"

COPY examples /app/examples
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /app
ENV RAY_USAGE_STATS_ENABLED=0

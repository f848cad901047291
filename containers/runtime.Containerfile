# Workers and routers. Build from the repository's root:
#   docker build -f containers/runtime.Containerfile --build-arg ACCELERATOR=cuda -t IMAGE .
#   docker build -f containers/runtime.Containerfile --build-arg ACCELERATOR=cpu -t IMAGE .
ARG ACCELERATOR=cuda
ARG BASE=docker.io/library/debian:bookworm-slim

FROM $BASE AS python
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
 && python3 -m venv /opt/splitserve
ENV PATH=/opt/splitserve/bin:/usr/sbin:/usr/bin:/sbin:/bin PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

FROM python AS build
# For a package mirror, a private CA or a folder of wheels.
ARG PIP_INDEX_URL PIP_CERT PIP_FIND_LINKS
RUN pip install -q hatchling
WORKDIR /src
COPY . .
RUN pip install -q --no-deps --no-build-isolation --prefix /out .
ARG EXTRAS=
RUN python containers/requirements.py runtime pyproject.toml $EXTRAS > /requirements.txt

# PyPI's torch brings the CUDA libraries and Triton; the node supplies the driver.
FROM python AS cuda
# Triton compiles a C launcher for each kernel at run time.
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends gcc libc6-dev python3-dev \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
# Some device plugins mount the driver's libraries under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV TORCH_INDEX_URL=

FROM python AS cpu
# The bfloat16 kernels are compiled at each start, for the node's processor.
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
ARG CPU_TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
ENV TORCH_INDEX_URL=$CPU_TORCH_INDEX_URL

FROM $ACCELERATOR
ARG PIP_INDEX_URL PIP_CERT PIP_FIND_LINKS
COPY --from=build /requirements.txt /src/constraints.txt /opt/
RUN pip install -q -c /opt/constraints.txt -r /opt/requirements.txt \
    ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"}
# The code comes last, so that a change to it rebuilds and ships one small layer.
COPY --from=build /out /opt/splitserve
# This id has no entry in /etc/passwd, and torch asks for its name and its home.
ENV USER=splitserve HOME=/tmp
USER 65532:65532
ENTRYPOINT ["splitserve"]

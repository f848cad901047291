# The operator. Build from the repository's root:
#   docker build -f containers/operator.Containerfile -t IMAGE .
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
RUN python containers/requirements.py operator pyproject.toml > /requirements.txt

FROM python
ARG PIP_INDEX_URL PIP_CERT PIP_FIND_LINKS
COPY --from=build /requirements.txt /src/constraints.txt /opt/
RUN pip install -q -c /opt/constraints.txt -r /opt/requirements.txt
# The code comes last, so that a change to it rebuilds and ships one small layer.
COPY --from=build /out /opt/splitserve
# This id has no entry in /etc/passwd, and kopf asks for its name.
ENV USER=splitserve
USER 65532:65532
ENTRYPOINT ["splitserve"]
CMD ["operator"]

# Any image with Python 3.11 or newer, and its venv module, will do.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY scheduler scheduler
COPY plugins plugins
COPY charts/muster/queues.yaml charts/muster/
RUN python3 -m venv /opt/muster \
    && /opt/muster/bin/pip install --no-cache-dir --constraint requirements.lock '.[agent]'

FROM ${BASE_IMAGE}
COPY --from=build /opt/muster /opt/muster
# The scheduler writes no files, so the root filesystem can be read-only.
ENV PATH=/opt/muster/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
# A number, because the kubelet cannot check runAsNonRoot against a name.
USER 65532:65532
ENTRYPOINT ["muster"]
CMD ["run"]

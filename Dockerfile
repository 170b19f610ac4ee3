# Debian 12 or later, with Python 3.14 in /usr/local.
ARG BASE_IMAGE=python:3.14-slim

FROM ${BASE_IMAGE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        libx11-6 libxext6 libxrender1 libgl1 libatomic1 libexpat1 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
# The default build of torch brings several gigabytes of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/gyoji
WORKDIR /source
COPY constraints.txt ./
RUN /opt/gyoji/bin/pip install --constraint constraints.txt --no-deps --index-url "${TORCH_INDEX}" torch
COPY pyproject.toml README.md ./
COPY service service
COPY scenarios scenarios
RUN /opt/gyoji/bin/pip install --constraint constraints.txt '.[ray]'

FROM base
COPY --from=build /opt/gyoji /opt/gyoji
COPY docker/entrypoint.sh docker/healthcheck.py /usr/local/bin/
# Without ray_bootstrap_config.yaml, a Ray head asks the clouds' metadata services where it runs.
RUN useradd --create-home --uid 10001 gyoji \
    && echo '{}' > /home/gyoji/ray_bootstrap_config.yaml \
    && install --directory --owner gyoji --group gyoji /data
USER 10001
WORKDIR /home/gyoji
ENV PATH=/opt/gyoji/bin:/usr/local/bin:/usr/bin:/bin \
    GYOJI_HOME=/data \
    GYOJI_HOST=0.0.0.0 \
    RAY_USAGE_STATS_ENABLED=0
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s CMD ["healthcheck.py"]
ENTRYPOINT ["entrypoint.sh"]
CMD ["gyoji", "serve"]

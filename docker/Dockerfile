# From the repository root:
#   docker build -f docker/Dockerfile --target service -t tilepick-service:0.1.0 .
# and likewise the targets cuda and rocm, which are daemons.

ARG PYTHON_IMAGE=python:3.12-slim-bookworm
ARG ROCM_IMAGE=rocm/dev-ubuntu-24.04:7.2

FROM ${PYTHON_IMAGE} AS wheel
COPY . /src
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src


FROM ${PYTHON_IMAGE} AS service
COPY --from=wheel /wheels /wheels
RUN python3 -m venv /opt/tilepick && \
    /opt/tilepick/bin/pip install --no-cache-dir "$(echo /wheels/*.whl)[server,postgres]"
RUN useradd --uid 10001 --create-home --home-dir /var/lib/tilepick tilepick
ENV PATH=/opt/tilepick/bin:$PATH
USER 10001
EXPOSE 8000
ENTRYPOINT ["tilepick"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]


# NVIDIA's container toolkit mounts the driver, and NVRTC comes from pip, so no CUDA base image is needed.
FROM ${PYTHON_IMAGE} AS cuda
COPY --from=wheel /wheels /wheels
RUN python3 -m venv /opt/tilepick && \
    /opt/tilepick/bin/pip install --no-cache-dir "$(echo /wheels/*.whl)[cuda]"
RUN useradd --uid 10001 --create-home --home-dir /var/lib/tilepick tilepick
ENV PATH=/opt/tilepick/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
ENTRYPOINT ["tilepick"]
CMD ["daemon", "--device", "gpu"]


# The base image brings the HIP runtime. hip-python must be of the same ROCm release.
FROM ${ROCM_IMAGE} AS rocm
ARG HIP_PYTHON="hip-python==7.2.*"
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheels /wheels
RUN python3 -m venv /opt/tilepick && \
    /opt/tilepick/bin/pip install --no-cache-dir "$(echo /wheels/*.whl)[hip,compiler]" "${HIP_PYTHON}"
RUN useradd --uid 10001 --create-home --home-dir /var/lib/tilepick tilepick
ENV PATH=/opt/tilepick/bin:$PATH
USER 10001
ENTRYPOINT ["tilepick"]
CMD ["daemon", "--device", "gpu"]

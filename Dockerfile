# Any Debian or Ubuntu image whose python3 package is 3.11 or later.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3 tini \
    && apt-get clean && rm -rf /var/lib/apt/lists/*


FROM python AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        cmake g++ locales ninja-build python3-dev python3-venv
# StringNormalizer, which text pipelines from scikit-learn use, does not load without this locale.
RUN localedef --no-archive -i en_US -f UTF-8 en_US.UTF-8 && python3 -m venv /opt/opserve
ENV PATH=/opt/opserve/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md ./
COPY ops ops
COPY service service
# Pinned, because another runtime may round, fuse or refuse a stored model differently after a rebuild.
ARG ONNXRUNTIME_VERSION=1.32.0
RUN pip install '.[grpc,hub,otel]' "onnxruntime==$ONNXRUNTIME_VERSION" \
    && pip uninstall --yes setuptools \
    && find /opt/opserve/lib/*/site-packages/numpy -name tests -prune -exec rm -r {} +
ARG OPENCL_DRIVER=
RUN [ -z "$OPENCL_DRIVER" ] || pip install '.[opencl]'
# Another build of the runtime, such as onnxruntime-gpu[cuda,cudnn]. They share a folder, so only one may stay.
ARG RUNTIME=
RUN [ -z "$RUNTIME" ] || { pip uninstall --yes onnxruntime && pip install "$RUNTIME==$ONNXRUNTIME_VERSION"; }


FROM python
# The package of an OpenCL driver, such as pocl-opencl-icd, which runs kernels on the CPU.
ARG OPENCL_DRIVER=
RUN if [ -n "$OPENCL_DRIVER" ]; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $OPENCL_DRIVER \
        && apt-get clean && rm -rf /var/lib/apt/lists/*; \
    fi
RUN useradd --uid 10001 --user-group --home-dir /tmp opserve \
    && install -d -o opserve -g opserve /data \
    && mkdir /models
COPY --from=build /usr/lib/locale/en_US.utf8 /usr/lib/locale/en_US.utf8
COPY --from=build /opt/opserve /opt/opserve
COPY docker/admin-token docker/is-ready /usr/local/bin/

ENV PATH=/opt/opserve/bin:$PATH \
    HOME=/tmp \
    LANG=en_US.UTF-8 \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    OPSERVE_HOST=0.0.0.0 \
    OPSERVE_PORT=8000 \
    OPSERVE_MODELS=/models \
    OPSERVE_STORE=/data/store
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000 8001
HEALTHCHECK --interval=5s --timeout=5s --start-period=5m CMD ["is-ready"]
# tini reaps the workers that are orphaned if their fork server is killed.
ENTRYPOINT ["tini", "--", "opserve"]
CMD ["serve"]

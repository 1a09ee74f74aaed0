# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t gpulsq:cpu .
#   docker build -f docker/Dockerfile --target gpu -t gpulsq:gpu .

FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 1000 --user-group --no-create-home --home-dir /tmp gpulsq
ENV PATH=/opt/gpulsq/bin:$PATH
WORKDIR /data
ENTRYPOINT ["with-kernels", "gpulsq"]
CMD ["--help"]

# CUDA's libraries come as wheels, and its driver from the host.
FROM base AS gpu
ARG CUDA=cuda13
RUN --mount=type=bind,rw,target=/source sh /source/docker/install.sh /opt/gpulsq "$CUDA,dask,plot"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

FROM base AS cpu
RUN --mount=type=bind,rw,target=/source sh /source/docker/install.sh /opt/gpulsq dask,plot
USER 1000:1000

# From the repository's root: docker build -f deploy/Dockerfile -t convserve .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# "cuda", or empty for the CPU engine alone.
ARG EXTRAS=cuda
COPY . /source
RUN python3 -m venv /opt/convserve \
    && /opt/convserve/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
COPY --from=build /opt/convserve /opt/convserve
RUN useradd --uid 10001 --create-home --home-dir /var/lib/convserve convserve
USER 10001
ENV PATH=/opt/convserve/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CONVSERVE_LISTEN=0.0.0.0:50051 \
    CONVSERVE_METRICS_LISTEN=0.0.0.0:9464 \
    CONVSERVE_STATE_DIR=/var/lib/convserve
VOLUME /var/lib/convserve
EXPOSE 50051 9464
HEALTHCHECK --start-period=60s CMD ["convserve", "info"]
ENTRYPOINT ["convserve"]
CMD ["serve"]

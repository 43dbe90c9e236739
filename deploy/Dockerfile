# From the repository's root: docker build -f deploy/Dockerfile -t convserve .

# Debian or Ubuntu, with Python 3.11 or later. For rocm, it must also have the HIP runtime and MIOpen.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# cuda, rocm or cpu
ARG ACCELERATOR=cuda
RUN fail() { echo "$1" >&2; exit 1; }; \
    case "$ACCELERATOR" in \
        cuda | cpu) ;; \
        rocm) { ldconfig -p; ls /opt/rocm/lib; } 2>/dev/null | grep -q libMIOpen \
            || fail "rocm needs a BASE with MIOpen, such as rocm/dev-ubuntu-24.04:7.2-complete" ;; \
        *) fail "ACCELERATOR is '$ACCELERATOR'; give cuda, rocm or cpu" ;; \
    esac; \
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "BASE needs python3, version 3.11 or later"
# Debian's and Ubuntu's own Python leave this out.
RUN python3 -c 'import ensurepip' 2>/dev/null \
    || { apt-get update && apt-get install --yes --no-install-recommends python3-venv; }
COPY . /source
RUN case "$ACCELERATOR" in cuda) extra="[cuda,pinned]" ;; rocm) extra="[rocm]" ;; *) extra= ;; esac \
    && python3 -m venv /opt/convserve \
    && /opt/convserve/bin/pip install --no-cache-dir "/source$extra" \
    && /opt/convserve/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
RUN groupadd --gid 10001 convserve \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/convserve convserve \
    && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/convserve
COPY --from=build /opt/convserve /opt/convserve
USER 10001:10001
# Listening beyond loopback, the server starts only with a token file, a client CA or CONVSERVE_INSECURE.
ENV PATH=/opt/convserve/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CONVSERVE_LISTEN=0.0.0.0:50051 \
    CONVSERVE_LANE_PORT=50053 \
    CONVSERVE_HEALTH_LISTEN=127.0.0.1:50052 \
    CONVSERVE_METRICS_LISTEN=0.0.0.0:9464 \
    CONVSERVE_STATE_DIR=/var/lib/convserve \
    CONVSERVE_LOG_FORMAT=json
VOLUME /var/lib/convserve
EXPOSE 50051 9464 50053
# The health port has no TLS, so this holds whatever the main port asks of its clients.
HEALTHCHECK --interval=15s --timeout=10s --start-period=5m \
    CMD ["convserve", "health", "--plaintext", "--address", "127.0.0.1:50052"]
ENTRYPOINT ["convserve"]
CMD ["serve"]

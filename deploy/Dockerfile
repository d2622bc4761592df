# From the repository's root: docker build -f deploy/Dockerfile -t REPOSITORY:0.2.0 .
# Any base with glibc and Python 3.11 or later will do. NVML comes from the node, at run time.
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
# Without a package index: "--no-index --find-links=/src/.cache/wheels"
ARG PIP_FLAGS=""
RUN --mount=type=bind,target=/src \
    python3 -m venv /opt/gpufence \
    && /opt/gpufence/bin/pip install --no-cache-dir ${PIP_FLAGS} --constraint /src/constraints.txt /src \
    && /opt/gpufence/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
LABEL org.opencontainers.image.title=gpufence org.opencontainers.image.licenses=Apache-2.0
# pip has compiled our packages, but slim images drop the standard library's bytecode, and the root is read-only.
RUN python3 -c "import compileall, re, sysconfig; \
compileall.compile_dir(sysconfig.get_path('stdlib'), rx=re.compile('/tests?/'), quiet=2)"
COPY --from=build /opt/gpufence /opt/gpufence
ENV PATH=/opt/gpufence/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["gpufence"]

# A server that starts from a warm compile cache. Compiled code depends on the GPU, which
# `docker build` cannot see, so a container fills the cache between two builds:
#
#   docker build --target warmup --tag compiled-lora-warmup .
#   mkdir -p build/cache
#   docker run --rm --gpus all --user "$(id -u)" --volume "$PWD/build/cache:/opt/compile-cache" \
#       compiled-lora-warmup MODEL
#   docker build --tag compiled-lora .
#
# docs/deployment.md has the details.

FROM python:3.11-slim-bookworm AS runtime

# A warm start needs no compiler. With one, a cache miss is a slow start and not a failure.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home server

# torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
# pip writes .pyc files, which the server could not, and they shorten every start.
ARG EXTRAS=serve,images,sentencepiece
ARG PACKAGES=s3fs
COPY pyproject.toml README.md LICENSE /source/
COPY compiled_lora /source/compiled_lora
COPY ops /source/ops
COPY passes /source/passes
RUN pip install --no-cache-dir "/source[${EXTRAS}]" ${PACKAGES}

# All that the server writes is under /tmp. torch asks for a user's name, which USER gives any uid.
ENV COMPILED_LORA_CACHE_DIR=/opt/compile-cache \
    HOME=/tmp/home \
    USER=server \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["compiled-lora", "serve", "--host", "0.0.0.0"]


# Fills the cache from the model's config alone.
FROM runtime AS warmup
ENTRYPOINT ["compiled-lora", "warmup", "--load-format", "dummy"]


FROM runtime AS server
# The cache is executable code, so it is root's, and the server may only read it.
COPY --chmod=755 build/cache ${COMPILED_LORA_CACHE_DIR}
# An empty or damaged cache fails the build.
RUN ls "${COMPILED_LORA_CACHE_DIR}"/*/*/manifest.json && compiled-lora cache verify

# Serves the bundle mounted at /bundle. There is no PyTorch in it. See docs/deployment.md.
FROM python:3.12-slim

# The extra that the bundle needs: cpu, cuda, tensorrt or tensorrt-rtx, or one of their -cu12 twins.
ARG BACKEND=cpu
# Engines load only in the version that built them, which is under "libraries" in manifest.json.
ARG TENSORRT_VERSION=
# The decoder for iPhones' HEIC photos is under the GPL. To add it: --build-arg EXTRAS=serve,heic
ARG EXTRAS=serve
COPY pyproject.toml README.md LICENSE /metafit/
COPY src /metafit/src
RUN pip install --no-cache-dir "/metafit[${EXTRAS},${BACKEND}]" \
        ${TENSORRT_VERSION:+"${BACKEND}==${TENSORRT_VERSION}.*"} \
    && useradd --create-home --uid 10001 metafit

# GKE mounts NVIDIA's driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=60s \
    CMD ["python", "-Pc", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["metafit-serve", "--engine", "/bundle", "--host", "0.0.0.0"]

# From the repository's root: docker build -f deploy/example/Dockerfile -t fr-otel-example:0.2.0 .
FROM pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime

COPY pyproject.toml README.md LICENSE /opt/fr-otel/
COPY fr_otel /opt/fr-otel/fr_otel
# This image keeps torch in the system's Python, which pip guards.
RUN python -m pip install --no-cache-dir --break-system-packages /opt/fr-otel

WORKDIR /workspace
COPY deploy/example/train.py deploy/example/until-scraped.sh ./

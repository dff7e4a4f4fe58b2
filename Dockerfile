FROM python:3.11-slim AS build
WORKDIR /opt/trialweave
RUN python -m venv tools && tools/bin/pip install --no-cache-dir "uv==0.13.*"
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY protocol protocol
COPY numerics numerics
COPY tables tables
COPY site_agent site_agent
COPY coordinator coordinator
RUN tools/bin/uv sync --locked --no-dev --no-editable --no-python-downloads

FROM python:3.11-slim
# The fonts are for the report's PDF figures.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core fonts-liberation \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --user-group --no-create-home trialweave
COPY --from=build /opt/trialweave/.venv /opt/trialweave/.venv
# Only /tmp need be writable.
ENV PATH=/opt/trialweave/.venv/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
WORKDIR /tmp
CMD ["trialweave", "--help"]

# The image for every node of a cluster. It has never been built: see docs/clusters.md.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# `ray up` copies files with rsync, and KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/pulmo
ENV PATH=/opt/pulmo/bin:$PATH

WORKDIR /opt/pulmo/source
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch torchvision

COPY pyproject.toml setup.py README.md LICENSE ./
COPY pulmo_ray pulmo_ray
RUN pip install --no-cache-dir --constraint constraints.txt . && ln -s /opt/pulmo/bin/ray /opt/pulmo/bin/pulmo /usr/local/bin

# Otherwise Ray ends a reader that waits a second for the encoders, and the next imports torch again.
ENV RAY_idle_worker_killing_time_threshold_ms=600000 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
WORKDIR /root

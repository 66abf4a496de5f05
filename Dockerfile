# For replicas that cannot pip install. Build it from a clone, and name it as `image` in the config.
ARG BASE=pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime
FROM ${BASE}

RUN useradd --create-home --uid 10001 trainer

# Newer PyTorch images refuse pip without this (PEP 668).
ENV PIP_BREAK_SYSTEM_PACKAGES=1

# Set this to the version of kfp that compiles your pipelines.
ARG KFP=2.18.2
COPY image-requirements.txt /tmp/
RUN python3 -m pip install --no-cache-dir "kfp==${KFP}" -r /tmp/image-requirements.txt

USER 10001
WORKDIR /home/trainer

# trainpool then checks that a component's packages are present, and installs nothing.
ENV TRAINPOOL_SKIP_INSTALL=1

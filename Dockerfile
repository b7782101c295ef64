# Two targets, `agent` and `orchestrator`. Neither holds PyTorch: bundles are trained elsewhere.
# Any glibc base will do whose python3 is 3.14 and has venv.
ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS tools
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt PIP_BUILD_CONSTRAINT=/source/constraints.txt
RUN python3 -m venv /pip && python3 -m venv --without-pip /opt/fogward
COPY . /source

FROM tools AS agent-install
# Any of `files`, `opcua` and `notify`, for an agent that has such a source or receiver of its own.
ARG AGENT_EXTRAS=""
RUN /pip/bin/pip --python /opt/fogward/bin/python install "/source${AGENT_EXTRAS:+[$AGENT_EXTRAS]}"

FROM tools AS orchestrator-install
RUN /pip/bin/pip --python /opt/fogward/bin/python install "/source[serve]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --no-create-home --home-dir /var/lib/fogward --shell /usr/sbin/nologin fogward \
    && install -d -o fogward -g fogward -m 700 /var/lib/fogward
ENV PATH=/opt/fogward/bin:$PATH
USER 10001:10001
WORKDIR /var/lib/fogward
VOLUME /var/lib/fogward
ENTRYPOINT ["fogward"]

FROM runtime AS orchestrator
COPY --from=orchestrator-install /opt/fogward /opt/fogward
EXPOSE 7443
CMD ["serve", "/etc/fogward/plant.yaml"]

# Its first start needs a token in FOGWARD_JOIN.
FROM runtime AS agent
COPY --from=agent-install /opt/fogward /opt/fogward
CMD ["agent", "--state", "/var/lib/fogward"]

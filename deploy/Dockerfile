# The runtime's and the orchestrator's images. build_images.py builds them, on a parent that has
# Python and Toolcell's locked dependencies.
FROM {parent} AS toolcell
COPY wheels/ /usr/src/toolcell/
RUN python3 -m pip install --no-index --no-deps --break-system-packages --no-cache-dir \
        --root-user-action=ignore --disable-pip-version-check /usr/src/toolcell/*.whl \
    && mkdir -m 1777 /var/lib/toolcell
ENV TOOLCELL_HOME=/var/lib/toolcell/home TOOLCELL_CONFIG=/etc/toolcell/toolcell.toml HOME=/tmp
USER 10001:10001
ENTRYPOINT ["toolcell"]

FROM toolcell AS runtime
CMD ["serve"]

FROM toolcell AS orchestrator
CMD ["agent-server"]

# A tool's wheels, which were fetched beforehand, and a copy of pip that does not stay.
FROM {parent} AS install
COPY . /install/
RUN cd /install && PYTHONPATH=/install python3 -m pip install --no-index --no-deps \
        --ignore-installed --root /staged --root-user-action=ignore --no-warn-script-location \
        --disable-pip-version-check --no-cache-dir wheels/*.whl

FROM {parent}
COPY --from=install /staged/ /

# A tool's wheels, which were fetched beforehand, and a copy of pip that does not stay.
# Some wheels hold .py files that are not Python, so a failure to compile is let pass.
FROM {parent}
COPY . /install/
RUN set -eu; \
    site="$(python3 -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"; \
    PYTHONPATH=/install python3 -m pip install --no-index --no-deps --no-compile --no-cache-dir \
        --break-system-packages --root-user-action=ignore --disable-pip-version-check \
        /install/wheels/*.whl; \
    rm -rf /install; \
    python3 -I -S -m compileall -qq -j0 -x /tests/ "$site" || true

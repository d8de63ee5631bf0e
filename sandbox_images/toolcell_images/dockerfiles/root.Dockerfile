# What every sandbox may count on. The parent is the official slim Python image, or a bootstrapped
# Debian that already has these packages and so needs no network here.
# /opt/launcher is what a pod starts through: see toolcell_runtime.sandbox.kubernetes.manifest.
FROM {parent}
RUN set -eu; \
    dpkg -s {packages} >/dev/null 2>&1 || ( \
        apt-get update \
        && apt-get install -y --no-install-recommends {packages} \
        && rm -rf /var/lib/apt/lists/* ); \
    mkdir -p /opt/launcher/pipes /opt/launcher/closed; \
    chmod 700 /opt/launcher/closed; \
    cp /bin/busybox /opt/launcher/; \
    python3 -I -m compileall -q -x '/(tests?|lib2to3)/' \
        "$(python3 -I -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

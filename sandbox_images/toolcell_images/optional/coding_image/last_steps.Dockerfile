# The image is read-only in a sandbox, so pip installs under HOME, which is /tmp. Debian's marker
# would forbid that. pip's cache would take up the sandbox's scratch space.
# git refuses to commit until it has an author.
RUN set -eu; \
    rm -f /usr/lib/python3*/EXTERNALLY-MANAGED; \
    printf '[global]\nno-cache-dir = true\ndisable-pip-version-check = true\nretries = 1\n' \
        > /etc/pip.conf; \
    git config --system user.name Agent; \
    git config --system user.email agent@sandbox.invalid; \
    git config --system init.defaultBranch main
ENV PATH=/tmp/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

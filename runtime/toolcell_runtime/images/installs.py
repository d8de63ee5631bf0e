"""Installs Debian and npm packages in images.

Downloading has a network, and runs none of an author's code. npm's install scripts run afterwards,
in a container that has no network.
"""

import json
from collections.abc import Sequence
from urllib.parse import urlsplit

from toolcell_runtime.core.errors import SetupError
from toolcell_runtime.images.builder import Image, ImageBuilder
from toolcell_runtime.images.folder import content_tag

OFFICIAL_NODE = "node:24-bookworm-slim"

_PREFIX = "/opt/npm"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_APT_INSTALL = (
    "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "
    '"$@" && rm -rf /var/lib/apt/lists/*'
)


def with_apt_packages(builder: ImageBuilder, parent: Image, packages: Sequence[str]) -> Image:
    if not packages:
        return parent
    instructions = f"FROM {parent.id}\n{_run('sh', '-c', _APT_INSTALL, 'apt', *packages)}"
    return _build(builder, "apt", instructions, network=True)


def with_node(builder: ImageBuilder, root: Image) -> Image:
    """Adds Node and npm: the official image's if it can be had, else Debian's, which are older."""
    if builder.config.base or builder.config.debian_mirror or not (node := _official_node(builder)):
        return with_apt_packages(builder, root, ("nodejs", "npm"))
    npm = "/usr/local/lib/node_modules/npm"
    steps = [
        f"FROM {root.id}",
        f"COPY --from={node} /usr/local/bin/node /usr/local/bin/",
        f"COPY --from={node} {npm}/ {npm}/",
        f"RUN for name in npm npx; do ln -s {npm}/bin/$name-cli.js /usr/local/bin/$name; done",
    ]
    return _build(builder, "node", "\n".join(steps))


def with_npm_packages(
    builder: ImageBuilder, node: Image, parent: Image, packages: Sequence[str]
) -> Image:
    """Installs in `parent`. The download runs in `node`, which has no git: npm would run the
    scripts of a dependency that names a repository, even when told to run none.
    """
    registry = builder.config.npm_registry
    where = ["--global", f"--prefix={_PREFIX}", "--cache=/tmp/npm"]
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    options += [f"--registry={registry}"] if registry else []
    download = f"FROM {node.id}\n{_run('npm', 'install', *where, *options, '--', *packages)}"
    on_host = urlsplit(registry or "").hostname in _LOOPBACK
    downloaded = _build(builder, "npm", download, network=True, host_network=on_host)
    steps = [
        f"FROM {parent.id}",
        f"COPY --from={downloaded.id} {_PREFIX}/ {_PREFIX}/",
        f"ENV PATH={_PREFIX}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        # `npx` then finds what is installed, and fails at once for anything else.
        f"ENV npm_config_prefix={_PREFIX} npm_config_offline=true",
        _run("npm", "rebuild", *where),
    ]
    return _build(builder, "npm", "\n".join(steps))


def _official_node(builder: ImageBuilder) -> str | None:
    try:
        return builder.find_or_pull_promptly(OFFICIAL_NODE).id
    except SetupError as error:
        builder.progress(f"Using Debian's Node. {error}")
        return None


def _run(*words: str) -> str:
    return f"RUN {json.dumps(words)}"


def _build(
    builder: ImageBuilder,
    kind: str,
    instructions: str,
    *,
    network: bool = False,
    host_network: bool = False,
) -> Image:
    tag = content_tag(kind, instructions)
    return builder.ensure(
        tag, lambda: builder.build(tag, instructions, network=network, host_network=host_network)
    )

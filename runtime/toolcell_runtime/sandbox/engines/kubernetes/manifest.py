"""A pod's manifest, with all its hardening. It meets the restricted Pod Security profile.

It has two containers. `relay` is trusted: see toolcell_images/pod/relay.py. `tool` has the tool's
image, and starts in a static shell of ours. That sets the process limit, which a pod has no field
for, and becomes the supervisor only once the relay has opened their pipes.
"""

import json
import os
import re
import secrets
from collections.abc import Mapping
from typing import Any

from toolcell_images.guest import layout
from toolcell_runtime.core.limits import MIB
from toolcell_runtime.sandbox.config import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import TOOL_LABEL
from toolcell_runtime.sandbox.engines.sizes import OPEN_FILES, scratch_bytes, shared_memory_bytes
from toolcell_runtime.sandbox.spec import BrokenTool, Spec

SANDBOX_LABEL = "toolcell.sandbox"
"""What the NetworkPolicy selects."""

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
IN_USE = {_SAFE_TO_EVICT: "false", "karpenter.sh/do-not-disrupt": "true"}
"""The annotations that keep a node autoscaler from evicting a pod."""

# The kernel counts processes by user across a node, so each pod is a user of its own.
_USERS = range(1_000_000, 2**31 - 1)
_RELAY_USER = 65_533
_RELAY = "/opt/toolcell/pod/relay.py"

_LAUNCH = """
trap exit TERM
ulimit -u {processes} && ulimit -c 0 && ulimit -n {descriptors} || exit
tries={tries}
until [ -p {launcher}/pipes/out ]; do
    [ $((tries -= 1)) -gt 0 ] && {launcher}/busybox usleep 100000 || exit
done
exec <{launcher}/pipes/in >{launcher}/pipes/out 2>/dev/null
exec "$@"
"""


def pod_for(
    name: str, spec: Spec, config: SandboxConfig, labels: Mapping[str, str], certificate: str
) -> dict[str, Any]:
    cluster = config.kubernetes
    claims = [_claim(spec.tool, *folder) for folder in spec.folders]
    sizes = {"scratch": scratch_bytes(spec), "shm": shared_memory_bytes(spec), "pipes": 4096}
    volumes = {
        **{
            volume: {"emptyDir": {"medium": "Memory", "sizeLimit": size}}
            for volume, size in sizes.items()
        },
        **{
            f"folder-{index}": {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
            for index, claim in enumerate(claims)
        },
    }
    folders = [
        {"name": f"folder-{index}", "mountPath": f"{layout.DATA}/{folder}", "readOnly": True}
        for index, (folder, _) in enumerate(spec.folders)
    ]
    seccomp = {"type": "RuntimeDefault"}
    if cluster.seccomp_profile:
        seccomp = {"type": "Localhost", "localhostProfile": cluster.seccomp_profile}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            # A label's value starts and ends with a letter or digit, and a tool's name need not.
            "labels": {**labels, SANDBOX_LABEL: "true", TOOL_LABEL: spec.tool[:63].strip("_-")},
            "annotations": {
                "sidecar.istio.io/inject": "false",
                "linkerd.io/inject": "disabled",
                _SAFE_TO_EVICT: "true",
            },
            "ownerReferences": _owners(),
        },
        "spec": {
            # Started in this order, so the relay's wait for the runtime includes no image pull.
            "containers": [
                _tool(spec, config, folders),
                _relay(spec, config, folders, certificate),
            ],
            "volumes": [{"name": volume, **source} for volume, source in volumes.items()],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "hostname": "sandbox",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # With no resolver to wait for, a look-up fails at once.
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "securityContext": {"runAsNonRoot": True, "seccompProfile": seccomp},
            "runtimeClassName": config.runtime or None,
            "imagePullSecrets": [{"name": secret} for secret in cluster.image_pull_secrets],
            "nodeSelector": cluster.node_selector,
            "tolerations": cluster.tolerations,
        },
    }


def _tool(spec: Spec, config: SandboxConfig, folders: list[Any]) -> dict[str, Any]:
    program, limits = spec.program, spec.limits
    script = _LAUNCH.format(
        processes=limits.processes + 1,
        descriptors=OPEN_FILES,
        tries=int(config.start_seconds * 10),
        launcher=program.launcher,
    )
    command = [f"{program.launcher}/busybox", "sh", "-c", script, "launch", *program.entrypoint]
    memory = limits.memory_mib * MIB
    return {
        **_container("tool", program.image, command, secrets.choice(_USERS)),
        # The image's variables are for the tool, and must not steer the shell or the supervisor.
        "env": [{"name": name, "value": ""} for name in dict(program.environment)],
        "resources": {
            "limits": {"cpu": limits.cpus, "memory": memory},
            "requests": {"cpu": min(config.kubernetes.cpu_request, limits.cpus), "memory": memory},
        },
        "volumeMounts": [
            {"name": "scratch", "mountPath": layout.SCRATCH},
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "pipes", "mountPath": f"{program.launcher}/pipes", "readOnly": True},
            *folders,
        ],
        # This is a file on the node that anyone may write, so it goes where only root can look.
        "terminationMessagePath": f"{program.launcher}/closed/log",
    }


def _relay(
    spec: Spec, config: SandboxConfig, folders: list[Any], certificate: str
) -> dict[str, Any]:
    cluster = config.kubernetes
    settings = {
        "certificate": certificate,
        "canaries": cluster.canary_addresses(),
        "policy_seconds": cluster.policy_seconds,
        "silence_seconds": cluster.silence_seconds,
        "folders": [folder["mountPath"] for folder in folders],
    }
    command = ["python3", "-I", "-S", _RELAY, json.dumps(settings)]
    return {
        **_container("relay", spec.program.base_image, command, _RELAY_USER),
        "stdin": True,
        "stdinOnce": True,
        "resources": {
            "limits": {"cpu": 1, "memory": 64 * MIB},
            "requests": {"cpu": "10m", "memory": 16 * MIB},
        },
        "volumeMounts": [{"name": "pipes", "mountPath": "/pipes"}, *folders],
    }


def _container(name: str, image: str, command: list[str], user: int) -> dict[str, Any]:
    return {
        "name": name,
        "image": image,
        # A name with no digest is an image loaded onto the nodes, and must never be pulled.
        "imagePullPolicy": "IfNotPresent" if "@" in image else "Never",
        # Kubernetes reads $(NAME) and $$ in a command.
        "command": [word.replace("$", "$$") for word in command],
        "workingDir": "/",
        "securityContext": {
            "runAsUser": user,
            "runAsGroup": user,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _claim(tool: str, name: str, source: str) -> str:
    if match := re.fullmatch(r"claim:([a-z0-9.-]+)", source):
        return match[1]
    raise BrokenTool(
        f"On Kubernetes a folder is a volume claim. Under [grants.{tool}], write "
        f'folders.{name} = "claim:NAME".'
    )


def _owners() -> list[dict[str, Any]]:
    """The runtime's own pod, if it is in one, so that Kubernetes deletes sandboxes with it.

    It is their controller, since `kubectl drain` refuses to evict a pod that has none.
    """
    name, uid = (os.environ.get(f"TOOLCELL_POD_{part}") for part in ("NAME", "UID"))
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
    return [owner] if name and uid else []

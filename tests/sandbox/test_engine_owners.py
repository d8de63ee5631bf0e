"""Which containers the sweep may treat as orphans."""

from types import SimpleNamespace

from toolcell_runtime.sandbox import SandboxConfig
from toolcell_runtime.sandbox.engines.engine import INSTANCE_LABEL, STORE_LABEL, owner_of
from toolcell_runtime.sandbox.engines.kubernetes.engine import KubernetesEngine

OURS = {STORE_LABEL: "store", INSTANCE_LABEL: "ours"}
THEIRS = {STORE_LABEL: "store", INSTANCE_LABEL: "theirs"}


def test_our_own_container_is_an_orphan_only_once_we_have_let_go_of_it():
    assert owner_of(OURS, OURS, held=True) == "ours"
    assert owner_of(OURS, OURS, held=False) == ""
    assert owner_of(THEIRS, OURS, held=False) == "theirs"


async def test_kubernetes_lists_the_stores_pods_for_the_sweep_and_its_own_for_a_ping():
    selectors = []

    async def labels(selector):
        selectors.append(selector)
        return {"lost": OURS, "other": THEIRS}

    engine = KubernetesEngine(SimpleNamespace(labels=labels, ping=labels), SandboxConfig(), OURS)
    assert await engine.owners() == {"lost": "", "other": "theirs"}
    await engine.ping()
    assert selectors == ["toolcell.store=store", "toolcell.store=store,toolcell.instance=ours"]

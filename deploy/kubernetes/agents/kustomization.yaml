# The orchestrator. It has a namespace of its own, so that the runtime cannot get at a model's key.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: toolcell-agents
resources: [orchestrator.yaml]
images:
  - name: toolcell-orchestrator
    newName: registry.example.com/toolcell-orchestrator
configMapGenerator:
  - name: toolcell
    files: [toolcell.toml]

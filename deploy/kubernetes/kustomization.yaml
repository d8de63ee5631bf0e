# The runtime. docs/guides/deploy.md has the steps, and the three Secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: toolcell
resources: [namespace.yaml, access.yaml, network.yaml, runtime.yaml]
images:
  - name: toolcell-runtime
    newName: registry.example.com/toolcell-runtime
configMapGenerator:
  - name: toolcell
    files: [toolcell.toml, images.lock.json]

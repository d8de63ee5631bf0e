#!/bin/sh
# Writes Go stubs to gen/ for Toolcell's API and the tools named, by default calculate.
# Needs toolcell and its Python, protoc-gen-go and protoc-gen-go-grpc on PATH.
set -eu
cd "$(dirname "$0")"
[ $# -gt 0 ] || set -- calculate
toolcell export --out api "$@" >/dev/null

files=$(cd api && find . -name '*.proto' | cut -c3-)
# Each M option puts a file's Go package inside this module.
options=module=example.com/client
for file in $files; do
    options="$options,M$file=example.com/client/gen/$(dirname "$file")"
done
python -m grpc_tools.protoc -Iapi --go_out="$options:." --go-grpc_out="$options:." $files

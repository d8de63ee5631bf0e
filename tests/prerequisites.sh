#!/bin/sh
# Installs those of the named Debian packages that are missing.
set -eu
command -v dpkg-query >/dev/null || { echo "The tests expect these programs: $*" >&2; exit 0; }
missing=
for package in "$@"; do
  dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0
[ "$(id -u)" = 0 ] || { echo "Packages are missing: sudo apt-get install$missing" >&2; exit 1; }
echo "Installing$missing"
apt-get update -qq
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null

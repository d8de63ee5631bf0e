#!/bin/sh
# Usage: build_images.sh TOOLCELL INSTALLER
# Builds the images. If no registry gives the base image, root installs mmdebstrap and tries again.
set -eu
if command -v mmdebstrap >/dev/null || ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
  exec "$1" build
fi
echo "Building the images"
# The first attempt's error is shown only if it is the last word.
if said=$("$1" build 2>&1); then
  echo "$said"
  exit
fi
case $said in
  *"install mmdebstrap"*) echo "No registry gave the base image, so it is built from a Debian mirror." ;;
  *) echo "$said" >&2; exit 1 ;;
esac
"$2" mmdebstrap
exec "$1" build

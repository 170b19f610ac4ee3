#!/usr/bin/env bash
# Builds the base image localhost/debian-base with debootstrap, for hosts without registry access.
# It copies the host's Python, which must be self-contained, like those of conda and uv.
set -euo pipefail
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep --invert-match security | sed -n 1p)
container=$(buildah from scratch)
trap 'buildah rm "$container" >/dev/null' EXIT
root=$(buildah mount "$container")
debootstrap --variant=minbase --include=ca-certificates bookworm "$root" "$mirror"
rm -f "$root"/var/cache/apt/archives/*.deb
cp --archive "$(python3 -c 'import sys; print(sys.base_prefix)')/." "$root/usr/local"
# If packages are downloaded through a proxy, the image needs the host's CA certificates.
cp /etc/ssl/certs/ca-certificates.crt "$root/usr/local/share/ca-certificates/host.crt"
chroot "$root" update-ca-certificates
buildah commit --quiet "$container" localhost/debian-base
